"""The private parts that our other packages may use. They import nothing else that is private."""

from accounting._epsilon import costs, finite_tail, gaussian_curve, gaussian_sums, poisson
from accounting._epsilon.costs import Cost, Price
from accounting._ledger import resumed_runs
from accounting._ledger.charging import Admission, LedgerOptions, charged, paid_for
from accounting._ledger.marks import Mark
from accounting._statements import chains

__all__ = [
    "Admission",
    "Cost",
    "LedgerOptions",
    "Mark",
    "Price",
    "chains",
    "charged",
    "costs",
    "finite_tail",
    "gaussian_curve",
    "gaussian_sums",
    "paid_for",
    "poisson",
    "resumed_runs",
]
