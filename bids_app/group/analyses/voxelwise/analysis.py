"""The options and the registry records of the tbss and vbm analyses."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from bids_app.core.options import declare_option
from bids_app.group.analysis import Analysis, PermutationOptions

if TYPE_CHECKING:
    from bids_app.group.contract import AnalysisPlan
    from bids_app.group.study.study import Study


@dataclass(frozen=True, kw_only=True)
class VbmOptions(PermutationOptions):
    title = "group level: VBM"

    vbm_fwhm: float = declare_option(8, "the smoothing of the maps, as a full width at half maximum", "MM", ge=4, le=20)


def _plan_tbss(study: Study, options: PermutationOptions) -> AnalysisPlan:
    from bids_app.group.analyses.voxelwise.tbss import plan_tbss_analysis

    return plan_tbss_analysis(study, options)


def _plan_vbm(study: Study, options: VbmOptions) -> AnalysisPlan:
    from bids_app.group.analyses.voxelwise.vbm import plan_vbm_analysis

    return plan_vbm_analysis(study, options)


TBSS = Analysis(name="tbss", options_class=PermutationOptions, plan=_plan_tbss, is_voxelwise=True)
VBM = Analysis(name="vbm", options_class=VbmOptions, plan=_plan_vbm, is_voxelwise=True)
