"""The tables with text: their readers, and the peer that reads text."""

import io

import numpy as np
import pandas as pd
import pytest

from evenband.benchmark.datasets.registry import DATASETS
from evenband.benchmark.datasets.splits import SplitSettings, split_table
from evenband.benchmark.datasets.table import Table
from evenband.benchmark.recipes import Recipe
from evenband.evaluation.metrics import compute_hits
from evenband.pipelines.frame_peers import run_frame_peer


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("chocolate", "ref,cocoa_percent,rating,notes\n7,70%,3.5,nutty\n", ["70%", "nutty", 3.5]),
        (
            "ikea",
            ",item_id,name,category,price,old_price,short_description,depth,height,width\n"
            "0,9,STIG,Bar,69.0,SR 80,Stool,1,2,3\n1,9,STIG,Chairs,69.0,SR 80,Stool,1,2,3\n",
            ["STIG", "Bar", "Stool", 1, 2, 3, 69],
        ),
        (
            "salaries",
            "current_annual_salary,division,date_first_hired,year_first_hired\n"
            "5.5,Transit,09/22/1986,1986\n",
            ["Transit", 1986, 5.5],
        ),
    ],
)
def test_a_text_table_keeps_its_text_and_has_its_target_last(name, text, expected):
    assert DATASETS[name].read(io.BytesIO(text.encode())).to_numpy().tolist() == [expected]


@pytest.mark.slow
def test_the_skrub_peer_reads_text_and_covers(rng):
    pytest.importorskip("skrub")
    is_large = rng.random(600) < 0.5
    titles = [f"{'wardrobe' if large else 'stool'} no. {i}" for i, large in enumerate(is_large)]
    frame = pd.DataFrame({"title": titles, "depth": np.where(rng.random(600) < 0.2, np.nan, 1)})
    table = Table.from_columns("shop", frame, 100 * is_large + rng.normal(size=600))
    split = split_table(table, 0, SplitSettings())
    intervals, _ = run_frame_peer(table, [split], Recipe(name="peer", base="skrub_mapie_cqr"), 0.1)
    (lower,), (upper,) = intervals.lower, intervals.upper
    assert compute_hits(lower, upper, table.y[split.test]).mean() == pytest.approx(0.9, abs=0.09)
    # Without the titles, an interval would have to span both prices.
    assert np.median(upper - lower) < 70
