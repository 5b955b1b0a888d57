"""The vocabulary of the reports: the tables behind `display_names`, and the definition of each statistic."""

from bids_app.core.atlases.regions import LABEL_NAME_OVERRIDES, LESION_REGION
from bids_app.core.measures import FREE_WATER_MEASURES

_LOBES = ("frontal", "temporal", "parietal", "occipital", "cingulate")
# The regions whose display name is not their own name with spaces for underscores.
REGION_DISPLAY_NAMES = {
    **{lobe: f"{lobe} cortex" for lobe in _LOBES},
    "precentral": "precentral gyrus",
    "postcentral": "postcentral gyrus",
    "superior_parietal": "superior parietal lobule",
    "cortex": "whole cortex",
    "whole_brain": "whole brain",
    "ventricles": "ventricles",
    "tiv": "intracranial cavity",
    "scp": "superior cerebellar peduncle",
    "mcp": "middle cerebellar peduncle",
    "vermis": "cerebellar vermis",
    "deep_nuclei": "deep cerebellar nuclei",
    "dentate": "dentate nucleus",
    "interposed_and_fastigial": "interposed and fastigial nuclei",
    "ventral_dc": "ventral diencephalon",
    LABEL_NAME_OVERRIDES["ventral_dc"]: "ventral diencephalon outside the midbrain",
    LESION_REGION: "white-matter lesions",
    "frontal_horns": "frontal horns",
    "substantia_nigra_anterior": "anterior substantia nigra",
    "substantia_nigra_posterior": "posterior substantia nigra",
    "3rd_ventricle": "third ventricle",
    "4th_ventricle": "fourth ventricle",
    "csf": "cerebrospinal fluid",
    "brain_stem": "brainstem",
    "inf_lat_vent": "temporal horn of the lateral ventricle",
    "thalamus_proper": "thalamus",
    "cerebellum_exterior": "cerebellar cortex",
    "cerebellum_white_matter": "cerebellar white matter",
    "cerebellar_vermal_lobules_i_v": "vermal lobules I to V",
    "cerebellar_vermal_lobules_vi_vii": "vermal lobules VI and VII",
    "cerebellar_vermal_lobules_viii_x": "vermal lobules VIII to X",
    "cingulum_cingulate": "cingulum (cingulate part)",
    "cingulum_cingulate_gyrus": "cingulum (cingulate part)",
    "cingulum_hippocampus": "cingulum (hippocampal part)",
    "fornix_stria_terminalis": "fornix and stria terminalis",
    "fornix_cres_stria_terminalis": "fornix (crus) and stria terminalis",
    "fornix_column_and_body": "fornix (column and body)",
    **{f"corpus_callosum_{part}": f"{part} of corpus callosum" for part in ("genu", "body", "splenium")},
    "juxtapositional_lobule_cortex_formerly_supplementary_motor_cortex": "supplementary motor cortex",
    "heschls_gyrus_includes_h1_and_h2": "Heschl's gyrus",
    "precuneous_cortex": "precuneus",
}
# The keys of `PLANIMETRIC_INDICES`. Their display names are complete without a measure.
INDEX_DISPLAY_NAMES = {
    "midbrain_to_pons": "midbrain-to-pons area ratio",
    "pons_to_midbrain_2": "pons-to-midbrain ratio 2.0",
    "mrpi": "MR parkinsonism index",
    "mrpi_2": "MR parkinsonism index 2.0",
}
# Regular expressions and their replacements, applied in order to the display name of a region.
REGION_NAME_SUBSTITUTIONS = {
    r" (anterior|posterior|superior|inferior) division$": r" (\1 division)",
    r" (pars \w+|temporooccipital part|medial segment)$": r" (\1)",
    r"\b(fronto|sub|inter|extra|semi) (?=occipital|gyral|lobar|hemispheric|nuclear|lunar)": r"\1-",
    r"\bgray\b": "grey",
}
# The measures whose `display_name` in the table of measures is too long for a label.
SHORT_MEASURE_NAMES = {
    "gm": "grey-matter amount",
    "fa_t": "tissue fractional anisotropy",
    "index": "index",
    "coverage": "coverage",
}
SET_NAMES_BY_KIND = {
    "volumes": "regional volumes",
    "staging-volumes": "volumes of both sides together",
    "planimetry": "brainstem planimetry",
    "mrpi": INDEX_DISPLAY_NAMES["mrpi"],
}
SET_NAMES_BY_MEASURES = {
    ("gm",): "grey matter",
    ("fa", "md"): "diffusion (FA and MD)",
    FREE_WATER_MEASURES: "free water",
}
SAMPLING_PHRASES_BY_KIND = {
    "roi": "by region",
    "pca": "by voxel",
    "skeleton": "on the skeleton",
    "smoothed": "by smoothed voxel",
}
POOLED_SET_NAMES = {"all sets": "all feature sets together", "skeleton": "all skeleton measures together"}
ATLAS_DISPLAY_NAMES = {"HarvardOxford": "Harvard-Oxford", "parkscan": "parkscan's"}
# The display name and unit of each variable that parkscan measures or recognises.
VARIABLE_LABELS = {
    "age": ("age", "years"),
    "tiv": ("intracranial volume", "mm³"),
}
STATISTIC_DEFINITIONS = {
    "accuracy": "Balanced accuracy is the share of each group called rightly, averaged over the groups, in people whom "
    "the model had not seen. With two groups, chance is 50%.",
    "auc": "AUC is the chance that a person of the group named earlier scores higher than one of the other; "
    "0.50 is chance.",
    "interval": "A 95% interval (CI) holds the values that the data do not rule out.",
    "p": "p is how often chance alone would give so strong a result.",
    "holm": "Corrected p is how often chance alone would give so strong a result in any of the comparisons.",
    "bound": "A p with ≤ is an upper bound, set by the number of permutations.",
    "tested": "Tested accuracy is that of a simpler run of the classifier. The p-values test it, and not the "
    "balanced accuracy.",
    "fdr": "Measures are counted at a false discovery rate of 5%, so one in twenty of those counted may be chance.",
    "q": "q is the lowest false discovery rate at which a measure would count.",
    "d": "d is the difference in standard deviations (SD), after adjustment; 0.8 is usually called large.",
    "r": "r is the correlation that is left after adjustment, from -1 to 1.",
    "rates": "Sensitivity is the share of the group named earlier called rightly, and specificity that of the other.",
    "calibration": "Calibration error is the mean gap between a stated probability and how often such calls are right.",
    "gap": "A gap is the difference between the groups in standard deviations (SD).",
    "fwe": "Family-wise p is how often chance alone would give so strong a result anywhere in the brain.",
    "maps": "TBSS and VBM compare maps of white and grey matter voxel by voxel, with correction for all their tests.",
    "t": "t is the difference between the groups over its standard error.",
    "z": "A z-score is the distance from the controls, in their standard deviations (SD).",
}
