"""The illustrations and ablations of the two papers."""

from kedro.pipeline import Node, Pipeline

from evenband.benchmark.datasets.splits import SplitSettings, build_replicas
from evenband.benchmark.datasets.table import Table
from evenband.benchmark.parameters import AblationSettings
from evenband.benchmark.recipes import Recipe
from evenband.benchmark.report.papers import adaptive_bands
from evenband.benchmark.report.papers.calibration_rules import (
    RuleRun,
    compare_rules,
    plot_rule_losses,
)
from evenband.benchmark.report.papers.textbook import plot_textbook_bands
from evenband.methods.interface import Setup
from evenband.pipelines import ingestion
from evenband.pipelines.preprocessing import split_rows
from evenband.reporting.html import render_template
from evenband.reporting.style import ResponsiveImage
from evenband.training.settings import TrainingSettings


def draw_textbook_bands() -> dict[str, ResponsiveImage]:
    """Draw the thesis's Figures 2.1 to 2.3."""
    return plot_textbook_bands()


def draw_adaptive_bands(training: TrainingSettings, device: str) -> dict[str, ResponsiveImage]:
    """Fit and draw Colombo's comparison of bands."""
    table = adaptive_bands.generate_table()
    bands = adaptive_bands.fit_bands(table, Setup(training=training, device=device))
    return {"adaptive_bands": adaptive_bands.plot_bands(table, bands)}


def train_with_each_rule(
    table: Table,
    recipe: Recipe,
    ablation: AblationSettings,
    split: SplitSettings,
    first_seed: int,
    alpha: float,
    training: TrainingSettings,
    device: str,
) -> list[RuleRun]:
    """Train one loss with leave-one-out, split, and doubled split calibration of the batch."""
    data = build_replicas(table, split_rows(table, split, ablation.seeds, first_seed))
    return compare_rules(data, recipe.name, Setup(alpha, training, device), ablation.epochs)


def write_figures(
    ablation: AblationSettings,
    textbook: dict[str, ResponsiveImage],
    adaptive: dict[str, ResponsiveImage],
    *comparisons: list[RuleRun],
) -> tuple[str, dict[str, bytes]]:
    """Draw the thesis's Figure 4.3, and put every figure on one page."""
    images = textbook | adaptive | {"calibration_rules": plot_rule_losses(comparisons)}
    runs = [run for comparison in comparisons for run in comparison]
    page = render_template("figures.html", images=images, runs=runs, ablation=ablation)
    return page, {name: image.wide for name, image in images.items()}


_LOSSES = ("q_ctr", "wm_ctr")


def create_pipeline(dataset: str) -> Pipeline:
    parameter_names = ["ablation", "split", "first_seed", "alpha", "training", "device"]
    comparisons = [
        Node(
            train_with_each_rule,
            [
                f"{dataset}.table",
                f"params:recipes.{loss}",
                *(f"params:{key}" for key in parameter_names),
            ],
            f"{loss}_rules.figure_data",
            name=f"{loss}_rules",
        )
        for loss in _LOSSES
    ]
    plot_nodes = [
        Node(draw_textbook_bands, None, "textbook_bands.figure_data", name="textbook_bands"),
        Node(
            draw_adaptive_bands,
            ["params:training", "params:device"],
            "adaptive_bands.figure_data",
            name="adaptive_bands",
        ),
    ]
    page = Node(
        write_figures,
        ["params:ablation", *(node.outputs[0] for node in [*plot_nodes, *comparisons])],
        ["figures_page", "figures_images"],
        name="write_figures",
    )
    figures = Pipeline([*plot_nodes, *comparisons, page], tags="figures")
    return ingestion.create_pipeline([dataset]) + figures
