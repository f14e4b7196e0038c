"""The table of built-in methods."""

from functools import partial

from evenband.conformal.families import LogScaled
from evenband.conformal.monotone import Multiplicative, quadratic
from evenband.conformal.thresholds import LeaveOneOut, SplitBatch
from evenband.methods.adaptive import Colombo, LocallyAdaptive
from evenband.methods.auto.method import Auto
from evenband.methods.chr import HistogramRegression
from evenband.methods.full import FullConformal
from evenband.methods.grouped import GroupedConformalTraining
from evenband.methods.interface import Method
from evenband.methods.neural import ConformalTraining, RomanoCQR, SplitConformal
from evenband.training.losses import adaptive_interval_score, pinball, width
from evenband.training.networks import TwoParameter

_ctr = partial(ConformalTraining, crossing_penalty=100.0)

METHODS: dict[str, Method] = {
    "auto": Auto(),
    "split": SplitConformal(),
    "lacp": LocallyAdaptive(),
    "mondrian": LocallyAdaptive(max_bins=20),
    "full": FullConformal(),
    "cqr": ConformalTraining(pinball, rule=None),
    "cqr_romano": RomanoCQR(),
    "chr": HistogramRegression(),
    "doicr": ConformalTraining(width, SplitBatch(), LogScaled()),
    "wm_ctr": _ctr(width, LeaveOneOut()),
    "q_ctr": _ctr(pinball, LeaveOneOut()),
    "aq_ctr": _ctr(adaptive_interval_score, LeaveOneOut(), n_outputs=3),
    "wm_ctr_sc": _ctr(width, SplitBatch()),
    "q_ctr_sc": _ctr(pinball, SplitBatch()),
    "q_ctr_mondrian": GroupedConformalTraining(pinball, LeaveOneOut(), crossing_penalty=100.0),
    "aq_cqr": ConformalTraining(adaptive_interval_score, rule=None, n_outputs=3),
    "colombo": Colombo(),
    "colombo_log": Colombo(Multiplicative("log")),
    "colombo_sigmoid": Colombo(Multiplicative("sigmoid")),
    "colombo_two_parameter": Colombo(network=TwoParameter, learning_rate=0.02),
    "colombo_quadratic": Colombo(quadratic, n_outputs=2),
}
