"""The `evenband` command. `app` declares it, and imports each subcommand's module lazily."""
