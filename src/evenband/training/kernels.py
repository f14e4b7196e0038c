"""The MLP's forward pass, backward pass and Adam step, compiled by numba.

`sizes` lists the widths, from the features to the outputs. A replica's weights are one flat vector:
a (fan_in + 1, fan_out) matrix for each layer, whose last row has the biases. Its activations are
one flat vector too: a (batch size, fan_in + 1) matrix for each layer, whose last column is all 1.
"""

import numpy as np

from evenband.arrays import Floats, Ints
from evenband.core.compiling import fast_kernel
from evenband.training.matmul import multiply, multiply_with_activation, multiply_with_derivative

_ZERO = np.float32(0)
# Adam flushes smaller values to zero, because their squares would be slow denormals.
_FLUSH_THRESHOLD = np.float32(1e-17)


@fast_kernel
def _reshape_slice(flat: Floats, start: int, rows: int, columns: int) -> Floats:
    return flat[start : start + rows * columns].reshape(rows, columns)


@fast_kernel
def _gather(x: Floats, rows: Ints, centre: Floats, inverse_scale: Floats, out: Floats) -> None:
    # Reading each cache line first prefetches them in parallel.
    for i in range(len(rows)):
        prefetch_sum = x[rows[i], -1]
        for j in range(0, x.shape[1], 16):
            prefetch_sum += x[rows[i], j]
        out[i, 0] = prefetch_sum
    for i in range(len(rows)):
        source, target = x[rows[i]], out[i]
        for j in range(len(source)):
            value = np.float32((source[j] - centre[j]) * inverse_scale[j])
            target[j] = value if value == value else _ZERO


@fast_kernel
def forward(
    table: tuple[Floats, Floats, Floats],
    active: Ints,
    rows: Ints,
    sizes: Ints,
    batch_size: int,
    weights: Floats,
    keys: Ints,
    dropout: float,
    activations: Floats,
    panel: Floats,
    outputs: Floats,
) -> None:
    """Fill `outputs` (active, rows, outputs), `batch_size` rows at a time.

    `backward` requires `activations` to be large enough for every replica and row. A smaller array
    is reused as scratch space.
    """
    x, centre, inverse_scale = table
    for slot in range(len(active)):
        replica, buffer = active[slot], activations[slot % len(activations)]
        for start in range(0, rows.shape[1], batch_size):
            block_rows = rows[slot, start : start + batch_size]
            row_count, key = len(block_rows), keys[replica]
            weight_offset = activation_offset = 0
            inputs = _reshape_slice(buffer, activation_offset, row_count, sizes[0] + 1)
            _gather(x, block_rows, centre[replica], inverse_scale[replica], inputs)
            for layer in range(1, len(sizes)):
                fan_in, fan_out = sizes[layer - 1], sizes[layer]
                matrix = _reshape_slice(weights[replica], weight_offset, fan_in + 1, fan_out)
                if layer == len(sizes) - 1:
                    multiply(inputs, matrix, outputs[slot, start : start + row_count], panel)
                    break
                weight_offset += matrix.size
                activation_offset += batch_size * (fan_in + 1)
                key += row_count * fan_in
                hidden = _reshape_slice(buffer, activation_offset, row_count, fan_out + 1)
                multiply_with_activation(inputs, matrix, hidden[:, :fan_out], panel, key, dropout)
                inputs = hidden


@fast_kernel
def apply_adam_step(
    weights: Floats,
    gradient: Floats,
    moments: Floats,
    step: int,
    learning_rate: float,
    weight_decay: float,
) -> None:
    """`torch.optim.Adam` at its default β and ε."""
    step_size = np.float32(learning_rate / (1 - 0.9**step))
    bias_correction = np.float32(1 / np.sqrt(1 - 0.999**step))
    first_moment, second_moment, decay = moments[0], moments[1], np.float32(weight_decay)
    for i in range(len(weights)):
        g = gradient[i] + decay * weights[i]
        m = np.float32(0.9) * first_moment[i] + np.float32(0.1) * g
        g = max(abs(g), _FLUSH_THRESHOLD)
        v = np.float32(0.999) * second_moment[i] + np.float32(0.001) * g * g
        w = weights[i] - step_size * m / (np.sqrt(v) * bias_correction + np.float32(1e-8))
        first_moment[i], second_moment[i] = _ZERO if abs(m) < _FLUSH_THRESHOLD else m, v
        weights[i] = _ZERO if abs(w) < _FLUSH_THRESHOLD else w


@fast_kernel
def backward(
    active: Ints,
    sizes: Ints,
    batch_size: int,
    weights: Floats,
    moments: Floats,
    activations: Floats,
    output_gradients: Floats,
    workspace: Floats,
    step: int,
    settings: tuple[float, float, float],
) -> None:
    """Backpropagate `output_gradients` (active, rows, outputs), and take Adam step `step`.

    The hidden activations are overwritten by their gradients. `workspace` is two rows of scratch
    space. `settings` are the learning rate, weight decay and dropout.
    """
    learning_rate, weight_decay, dropout = settings
    row_count, panel, gradient = output_gradients.shape[1], workspace[0], workspace[1]
    weight_count = activation_count = 0
    for layer in range(1, len(sizes)):
        weight_count += (sizes[layer - 1] + 1) * sizes[layer]
        activation_count += batch_size * (sizes[layer - 1] + 1)
    # Reverse order, because the forward pass leaves the last replica in the CPU cache.
    for slot in range(len(active) - 1, -1, -1):
        replica, delta = active[slot], output_gradients[slot]
        weight_offset, activation_offset = weight_count, activation_count
        for layer in range(len(sizes) - 1, 0, -1):
            fan_in, fan_out = sizes[layer - 1], sizes[layer]
            weight_offset -= (fan_in + 1) * fan_out
            activation_offset -= batch_size * (fan_in + 1)
            inputs = _reshape_slice(activations[slot], activation_offset, row_count, fan_in + 1)
            matrix_gradient = _reshape_slice(gradient, weight_offset, fan_in + 1, fan_out)
            multiply(inputs.T, delta, matrix_gradient, panel)
            if layer > 1:
                matrix = _reshape_slice(weights[replica], weight_offset, fan_in, fan_out)
                multiply_with_derivative(delta, matrix.T, inputs[:, :fan_in], panel, dropout)
                delta = inputs[:, :fan_in]
        apply_adam_step(
            weights[replica, :weight_count],
            gradient,
            moments[replica],
            step,
            learning_rate,
            weight_decay,
        )
