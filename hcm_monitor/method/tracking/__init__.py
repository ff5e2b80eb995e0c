"""The tracker: what other wafers' measurements say of the network's error on this one.

The errors are a Gaussian process (`covariance`) with rare jumps (`jumps`). Each lot is worked out apart,
from a few dozen measured wafers (`neighbourhoods`), so the cost is linear and no lot depends on its company.
"""
