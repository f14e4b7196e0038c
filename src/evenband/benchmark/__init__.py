"""What only Kedro needs: datasets, peers, stored results, workers, hooks and the report."""
