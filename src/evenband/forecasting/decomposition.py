"""Splits contexts into seasonal effects, outliers and a seasonally adjusted remainder.

A context is one series' periods up to a forecast origin. Arrays of contexts have the shape
(contexts, periods), with NaN for a missing period.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evenband.arrays import Bools, Floats, Ints
from evenband.core.compiling import fast_kernel
from evenband.forecasting.calendar import Season

INTERMITTENT_ZERO_SHARE = 0.25
"""A context with a larger share of zeros is intermittent: its spikes are its demand."""

# The weight of a cycle halves after this many cycles or periods, whichever is longer.
_HALF_LIFE_CYCLES, _HALF_LIFE_PERIODS = 6.0, 120.0
# A slot is a peak if its mean is this many standard errors from zero.
_PEAK_Z_SCORE = 3.5
# The weight, in independent slots, of the prior that a cycle which was seen once will not recur.
_SINGLE_CYCLE_PRIOR_COUNT = 12.0
# The relative standard deviation of a peak's height from one cycle to the next.
_PEAK_VARIATION = 0.3
# An outlier is this many median absolute residuals from the running median.
_OUTLIER_THRESHOLD = 9.0
# The running median has 2 * radius + 1 periods, so it removes shocks of up to `radius` periods.
_MEDIAN_RADIUS = 6
# A longer shock starts with a jump of this many thresholds, and ends when this share of it is left.
_SHOCK_JUMP_RATIO, _SHOCK_END_SHARE = 1.5, 0.25
# With more jumps than this in a context, they are its normal behaviour.
_MAX_SHOCK_JUMP_COUNT = 8
# A data error lies this many times further from the median than the 97th percentile does.
_DATA_ERROR_RATIO = 25.0
# With fewer cycles, an outlier cannot be told from its slot's effect.
_MIN_CYCLES_TO_REFIT = 3


@dataclass(frozen=True)
class Decomposition:
    """The seasonal effects of some contexts.

    Attributes
    ----------
    adjusted : the contexts minus their seasonal effects.
    tables : for each season, shape (4, contexts, slots + 1): each slot's effect, the variance of
        that estimate, its relative residual variance, and the variance of its peak's height. The
        last column serves slot -1.
    strengths : shape (contexts, seasons): the share of the detrended variance that recurs.
    """

    adjusted: Floats
    tables: list[Floats]
    strengths: Floats


def decompose(
    contexts: Floats, is_intermittent: Bools, seasons: Sequence[Season], slots: Sequence[Ints]
) -> Decomposition:
    """Estimate and subtract each season in turn. `slots` has an array like `contexts` for each.

    Any sale of an intermittent series resembles a peak, so its peaks must recur once more.
    """
    adjusted, tables = contexts.copy(), list[Floats]()
    strengths = np.zeros((len(contexts), len(seasons)))
    for index, season in enumerate(seasons):
        table = np.zeros((4, len(contexts), season.slot_count + 1))
        table[2] = 1
        strengths[:, index] = _subtract_season(
            adjusted,
            is_intermittent,
            slots[index],
            season.cycle_length,
            season.trend_window,
            season.min_peak_count,
            table,
        )
        tables.append(table)
    return Decomposition(adjusted, tables, strengths)


def find_outliers(
    contexts: Floats, seasons: Sequence[Season], slots: Sequence[Ints]
) -> tuple[Bools, Decomposition]:
    """Return which values are outliers, and the decomposition that includes them."""
    logs = take_logarithms(contexts)
    is_positive = ~np.isnan(logs).all(axis=1, keepdims=True)
    is_intermittent = get_zero_shares(contexts) > INTERMITTENT_ZERO_SHARE
    decomposition = decompose(
        np.where(is_positive, logs, contexts), is_intermittent, seasons, slots
    )
    is_outlier = _flag_outliers(decomposition.adjusted) & ~is_intermittent[:, None]
    return is_outlier, decomposition


def take_logarithms(contexts: Floats) -> Floats:
    """Return the logarithms of the contexts that are positive throughout, and otherwise NaN."""
    return np.log(np.where((contexts <= 0).any(axis=1, keepdims=True), np.nan, contexts))


def get_zero_shares(contexts: Floats) -> Floats:
    counts = np.count_nonzero(~np.isnan(contexts), axis=1)
    return np.count_nonzero(contexts == 0, axis=1) / counts.clip(1)


def mask_refittable_outliers(contexts: Floats, is_outlier: Bools, season_length: int) -> Floats:
    """Return the contexts without the outliers that would distort their seasonal effects."""
    counts = np.count_nonzero(~np.isnan(contexts), axis=1)[:, None]
    return np.where(is_outlier & (counts >= _MIN_CYCLES_TO_REFIT * season_length), np.nan, contexts)


def find_data_errors(contexts: Floats) -> Bools:
    """Return which values are far beyond all but a few of their context, such as 99999."""
    counts = np.count_nonzero(~np.isnan(contexts), axis=1)[:, None]
    medians = np.take_along_axis(np.sort(contexts, axis=1), counts // 2, axis=1)
    distances = np.abs(contexts - medians)
    ranks = (counts - 3 - counts * 3 // 100).clip(0)
    references = np.take_along_axis(np.sort(distances, axis=1), ranks, axis=1)
    # A rare sale among zeros is no error.
    has_variation = np.count_nonzero(distances > 0, axis=1)[:, None] >= 10
    return has_variation & (distances > _DATA_ERROR_RATIO * references)


@fast_kernel
def _subtract_season(
    contexts: Floats,
    is_intermittent: Bools,
    slots: Ints,
    cycle_length: int,
    window: int,
    min_peak_count: int,
    out: Floats,
) -> Floats:
    """Subtract empirical Bayes slot effects in place, fill `out`, and return the strengths.

    A one-way analysis of variance of the detrended values, with one observation for each slot and
    cycle, gives the variance between slots. One standard error is subtracted from it.
    """
    length, slot_count = contexts.shape[1], out.shape[2] - 1
    cycle_count = (length - 1) // cycle_length + 1
    decay = 0.5 ** (1 / max(_HALF_LIFE_CYCLES, _HALF_LIFE_PERIODS / cycle_length))
    strengths, residuals = np.zeros(len(contexts)), np.empty(length)
    cells, moments = np.empty((2, cycle_count, slot_count)), np.empty((5, slot_count))
    for row in range(len(contexts)):
        values, first = contexts[row], 0
        while first < length and np.isnan(values[first]):
            first += 1
        if length - first < max(0.75 * max(window, cycle_length), 4):
            continue
        _detrend(values[first:], window, residuals[first:])
        cells[:], moments[:] = 0.0, 0.0
        for cycle in range(cycle_count):
            stop = length - cycle * cycle_length
            for t in range(max(stop - cycle_length, first), stop):
                if slots[row, t] >= 0 and not np.isnan(values[t]):
                    cells[0, cycle, slots[row, t]] += residuals[t]
                    cells[1, cycle, slots[row, t]] += 1
        weight = 1.0
        for cycle in range(cycle_count):
            for slot in range(slot_count):
                if cells[1, cycle, slot]:
                    cells[0, cycle, slot] /= cells[1, cycle, slot]
                    moments[0, slot] += weight
                    moments[1, slot] += weight**2
                    moments[2, slot] += weight * cells[0, cycle, slot]
                    moments[3, slot] += weight * cells[0, cycle, slot] ** 2
                    moments[4, slot] += 1
            weight *= decay

        # Smooth noise has fewer independent slots, and so resembles a season more often.
        lag_product, square_sum = 0.0, 1e-300
        for cycle in range(min(cycle_count, 8)):
            previous = 0.0
            for slot in range(slot_count):
                if cells[1, cycle, slot]:
                    deviation = cells[0, cycle, slot] - moments[2, slot] / moments[0, slot]
                    lag_product += deviation * previous
                    square_sum += deviation**2
                    previous = deviation
        autocorrelation = max(lag_product / square_sum, 0.0)

        within, between, inverse_count, total_dof, repeated_count = 0.0, 0.0, 0.0, 0.0, 0
        total_square, total_weight, observed_count = 0.0, 1e-300, 0
        for slot in range(slot_count):
            total_square += moments[3, slot]
            total_weight += moments[0, slot]
            observed_count += moments[4, slot] > 0
            if moments[4, slot] > 1:
                mean = moments[2, slot] / moments[0, slot]
                dof = moments[0, slot] - moments[1, slot] / moments[0, slot]
                within += moments[3, slot] - mean * moments[2, slot]
                between += dof * mean**2
                inverse_count += dof * moments[1, slot] / moments[0, slot] ** 2
                total_dof += dof
                repeated_count += 1
        if total_dof > 2:
            within, inverse_count = max(within / total_dof, 1e-24), inverse_count / total_dof
            independent_count = repeated_count * (1 - autocorrelation**2) / (1 + autocorrelation**2)
            # A short overlap of two cycles says little, and the detrending has been fitted to it.
            prior_count = _SINGLE_CYCLE_PRIOR_COUNT * (1 - repeated_count / observed_count) ** 2
            prior_share = prior_count / (prior_count + independent_count)
            within += prior_share * max(total_square / total_weight - within, 0.0)
            margin = np.sqrt(2 / (independent_count * (1 - inverse_count)))
            between = max(between / total_dof - within * inverse_count * (1 + margin), 0.0)
        else:
            within, between = max(total_square / total_weight, 1e-24), 0.0
        strengths[row] = between / (between + within)

        for slot in range(slot_count):
            if not moments[4, slot]:
                out[1, row, slot] = between
                continue
            mean = moments[2, slot] / moments[0, slot]
            count = moments[0, slot] ** 2 / moments[1, slot]
            dof = moments[0, slot] - moments[1, slot] / moments[0, slot]
            squares = max(moments[3, slot] - mean * moments[2, slot], 0.0)
            variance = squares / dof if moments[4, slot] > 1 else within
            shrinkage, peak_share = between / (between + within / count), 0.0
            if moments[4, slot] >= min_peak_count + is_intermittent[row]:
                noise_share = _PEAK_Z_SCORE**2 * max(within, variance) / count / (mean**2 + 1e-300)
                peak_share = max(1 - min(noise_share, 1.0) ** 2 - shrinkage, 0.0)
            out[0, row, slot] = (shrinkage + peak_share) * mean
            out[1, row, slot] = shrinkage * within / count
            out[2, row, slot] = (squares / within + 6) / (dof + 6)
            out[3, row, slot] = (_PEAK_VARIATION * peak_share * mean / count) ** 2
        for t in range(first, length):
            values[t] -= out[0, row, slots[row, t]]
    return strengths


@fast_kernel
def _detrend(values: Floats, window: int, out: Floats) -> None:
    """Subtract a line and a centred moving average, whose window stays whole at both ends."""
    length, slope, pair_count = len(values), 0.0, 0.5
    for t in range(window, length):
        change = values[t] - values[t - window]
        if not np.isnan(change):
            slope += change / window
            pair_count += 1
    slope /= pair_count
    total, count, start, stop = 0.0, 0, 0, 0
    for t in range(length):
        while stop < min(max(t - window // 2, 0) + window, length):
            if not np.isnan(values[stop]):
                total += values[stop] - slope * stop
                count += 1
            stop += 1
        while start < stop - window:
            if not np.isnan(values[start]):
                total -= values[start] - slope * start
                count -= 1
            start += 1
        out[t] = values[t] - slope * t - total / max(count, 1)


@fast_kernel
def _flag_outliers(adjusted: Floats) -> Bools:
    """Return which seasonally adjusted values are spikes or part of a shock that has ended.

    A shock that lasts until the end of its context may be a change of level, so only a single last
    value counts as an outlier there.
    """
    length = adjusted.shape[1]
    is_outlier = np.zeros(adjusted.shape, np.bool_)
    indices, values = np.empty(length, np.int64), np.empty(length)
    buffer = np.empty(2 * _MEDIAN_RADIUS + 1)
    for row in range(len(adjusted)):
        count = 0
        for t in range(length):
            if not np.isnan(adjusted[row, t]):
                indices[count], values[count] = t, adjusted[row, t]
                count += 1
        if count <= len(buffer):
            continue
        # The mean absolute change, without the changes that exceed three times that mean.
        scale = np.inf
        for _ in range(3):
            total, included_count = 0.0, 0
            for t in range(1, count):
                change = abs(values[t] - values[t - 1])
                total += change if change <= 3 * scale else 0.0
                included_count += change <= 3 * scale
            scale = total / included_count
        # For Gaussian noise the median absolute residual is 0.6 times the mean absolute change.
        threshold = _OUTLIER_THRESHOLD * 0.6 * scale
        shock_stop = 0
        for t in range(count):
            jump = abs(values[t] - values[t - 1 if t else 1])
            if threshold <= 0 or (jump <= threshold / 2 and t >= shock_stop):
                continue
            start = min(max(t - _MEDIAN_RADIUS, 0), count - len(buffer))
            for i in range(len(buffer)):
                buffer[i] = values[start + i]
            median = _select_median(buffer)
            for i in range(len(buffer)):
                buffer[i] = abs(buffer[i] - median)
            limit = max(threshold, _OUTLIER_THRESHOLD * _select_median(buffer))
            if abs(values[t] - median) > limit:
                is_outlier[row, indices[t]], shock_stop = True, t + 2
        shock_stop, jump_count = 0, 0
        for t in range(1, count):
            jump_count += abs(values[t] - values[t - 1]) > threshold
        for t in range(1, count if jump_count <= _MAX_SHOCK_JUMP_COUNT else 0):
            jump = values[t] - values[t - 1]
            if t > shock_stop and abs(jump) > _SHOCK_JUMP_RATIO * threshold > 0:
                for stop in range(t + 1, min(t + count // 3, count)):
                    if (values[stop] - values[t - 1]) / jump < _SHOCK_END_SHARE:
                        for i in range(t, stop):
                            is_outlier[row, indices[i]] = True
                        shock_stop = stop
                        break
        if is_outlier[row, indices[count - 1]] and is_outlier[row, indices[count - 2]]:
            for t in range(count - 1, -1, -1):
                if not is_outlier[row, indices[t]]:
                    break
                is_outlier[row, indices[t]] = False
    return is_outlier


@fast_kernel
def _select_median(values: Floats) -> float:
    """Sort a short array of odd length in place, and return its median."""
    for i in range(1, len(values)):
        while i and values[i] < values[i - 1]:
            values[i], values[i - 1] = values[i - 1], values[i]
            i -= 1
    return values[len(values) // 2]
