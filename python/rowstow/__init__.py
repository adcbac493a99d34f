"""Plans the sharding and caching of embedding tables. For TorchRec, see `rowstow.torchrec`."""

from rowstow import _converter, _core
from rowstow._answers import Diff, Evaluation, Explanation
from rowstow._core import VERSION, presets
from rowstow._errors import EnvironmentFailure, Error, Fix, InputError, NoPlanError
from rowstow._export import ExportInfo, apply_deltas, export
from rowstow._plan import Plan, Shard, TablePlan
from rowstow._planning import check, diff, explain, plan
from rowstow._profile import Profile, SpecProfile, profile
from rowstow._spec import Spec
from rowstow._whatif import Answer, Scenario, Study, whatif

_core.set_converter(_converter.COMMAND)

__version__ = VERSION
__all__ = [
    "Answer",
    "Diff",
    "EnvironmentFailure",
    "Error",
    "Evaluation",
    "Explanation",
    "ExportInfo",
    "Fix",
    "InputError",
    "NoPlanError",
    "Plan",
    "Profile",
    "Scenario",
    "Shard",
    "Spec",
    "SpecProfile",
    "Study",
    "TablePlan",
    "apply_deltas",
    "check",
    "diff",
    "explain",
    "export",
    "plan",
    "presets",
    "profile",
    "whatif",
]
