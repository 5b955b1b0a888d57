"""The modalities, in the order in which a visit's scans are measured."""

from bids_app.core.measures import register_definition
from bids_app.participant.anat.modality import T1W
from bids_app.participant.dwi.modality import DIFFUSION
from bids_app.participant.modality import Modality


def _register_modalities(*modalities: Modality) -> dict[str, Modality]:
    """Add the definitions of `modalities` to the table of measures, and return the records by name."""
    for modality in modalities:
        register_definition(modality.definition)
    return {modality.name: modality for modality in modalities}


MODALITIES = _register_modalities(
    T1W,
    DIFFUSION,
)
