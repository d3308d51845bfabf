"""What TD-MPC2's model, Q ensemble and prior have in common."""

from tfwm.nn.layers import Style

STYLE = Style("mish", "layer", "small", norm_epsilon=1e-5)
BINS, LIMIT = 101, 10.0  # Of rewards and values, in symlog units.
