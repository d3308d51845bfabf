"""Our recipe's RSSM for vectors, whose stochastic state is the readings themselves.

The next readings are the present ones, plus a linear (ARX) term, plus a network's correction, plus
noise from a mixture of normals.

Axes: D readings, L of their lags, A action entries, K of their lags, M members, C components.
"""
