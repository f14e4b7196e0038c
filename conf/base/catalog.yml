# A StoredResult is a directory with one file for each combination of code, parameters and inputs.
# StoredTable and StoredPlots add a preview for Kedro-Viz. A path may be a URL, such as s3://.

"{dataset}.source":
  type: evenband.benchmark.catalog.DataSource
  dataset: "{dataset}"
  path: data/01_raw
  metadata: {kedro-viz: {layer: sources}}

"{dataset}.table":
  type: evenband.benchmark.catalog.StoredTable
  path: data/03_primary/{dataset}/table
  metadata: {kedro-viz: {layer: tables}}

"{dataset}.splits":
  type: evenband.benchmark.catalog.StoredResult
  path: data/05_model_input/{dataset}/splits
  metadata: {kedro-viz: {layer: splits}}

"{dataset}.bins":
  type: evenband.benchmark.catalog.StoredResult
  path: data/05_model_input/{dataset}/bins
  metadata: {kedro-viz: {layer: clusters}}

"{dataset}.{method}.model":
  type: evenband.benchmark.catalog.StoredResult
  path: data/06_models/{dataset}/{method}
  metadata: {kedro-viz: {layer: models}}

"{dataset}.{method}.intervals":
  type: evenband.benchmark.catalog.StoredResult
  path: data/07_model_output/{dataset}/intervals/{method}
  metadata: {kedro-viz: {layer: intervals}}

"{dataset}.{method}.package":
  type: evenband.benchmark.catalog.StoredResult
  path: data/07_model_output/{dataset}/packages/{method}
  metadata: {kedro-viz: {layer: intervals}}

"{dataset}.{method}.metrics":
  type: evenband.benchmark.catalog.StoredTable
  path: data/07_model_output/{dataset}/metrics/{method}
  metadata: {kedro-viz: {layer: metrics}}

"{dataset}.results":
  type: evenband.benchmark.catalog.StoredTable
  path: data/07_model_output/{dataset}/results
  metadata: {kedro-viz: {layer: results}}

"{dataset}.plots":
  type: evenband.benchmark.catalog.StoredPlots
  path: data/07_model_output/{dataset}/plots
  metadata: {kedro-viz: {layer: plots}}

results_table:
  type: evenband.benchmark.catalog.WholeFile
  filepath: data/08_reporting/results.csv
  dataset: {type: pandas.CSVDataset, save_args: {index: false}}
  metadata: {kedro-viz: {layer: report}}

report_page:
  type: evenband.benchmark.catalog.WholeFile
  filepath: data/08_reporting/report.html
  dataset: &page
    type: text.TextDataset
    fs_args:
      open_args_load: {mode: r, encoding: utf-8}
      open_args_save: {mode: w, encoding: utf-8}
  metadata: {kedro-viz: {layer: report}}

report_images:
  type: evenband.benchmark.catalog.ImageFolder
  path: data/08_reporting/figures
  manifest: report_images
  metadata: {kedro-viz: {layer: report}}

"{figure}.figure_data":
  type: evenband.benchmark.catalog.StoredResult
  path: data/07_model_output/figures/{figure}
  metadata: {kedro-viz: {layer: plots}}

figures_page:
  type: evenband.benchmark.catalog.WholeFile
  filepath: data/08_reporting/figures.html
  dataset: *page
  metadata: {kedro-viz: {layer: report}}

figures_images:
  type: evenband.benchmark.catalog.ImageFolder
  path: data/08_reporting/figures
  manifest: figures_images
  metadata: {kedro-viz: {layer: report}}
