"""Fitting of one group's event-based model, with its uncertainty and the stage of every visit."""

from dataclasses import asdict

import numpy as np
import pandas as pd

from bids_app.group.analyses.stage import tables
from bids_app.group.analyses.stage.analysis import StagingOptions
from bids_app.group.analyses.stage.results import GroupStagingResult
from bids_app.group.progression.planning import ProgressionJob
from bids_app.staging import uncertainty
from bids_app.staging.model import EventSequenceModel
from bids_app.staging.selection import rank_significant_biomarkers
from bids_app.staging.verdict import evaluate_event_sequence
from bids_app.stats.demographics import summarise_demographics

_MCMC_SWEEP_COUNT = 5000


def fit_group_staging(job: ProgressionJob, options: StagingOptions, demographic_tests: str) -> GroupStagingResult:
    """Fit and evaluate the model of `job`. `demographic_tests` is the test policy of `summarise_demographics`."""
    cohort = job.cohort
    biomarker_indices = job.biomarker_indices
    rng = np.random.default_rng(options.derive_seed(cohort.group))
    use_kde = options.mixture == "kde"
    candidates = cohort.to_baseline_sample()
    full_sample = cohort.to_full_sample().select_columns(biomarker_indices)
    training_sample = candidates.select_columns(biomarker_indices)
    biomarker_names = job.biomarker_names

    model = EventSequenceModel.fit(training_sample, rng, use_kde)
    max_likelihood_order, mcmc_orders = model.sample_order_posterior(training_sample, _MCMC_SWEEP_COUNT, rng)
    cross_validation = uncertainty.cross_validate_event_model(
        candidates,
        biomarker_indices,
        reselect_biomarkers=not options.biomarkers,
        rng=rng,
        use_kde=use_kde,
        rule=options.biomarker_rule,
    )
    rule = None if options.biomarkers else options.biomarker_rule
    bootstraps = uncertainty.bootstrap_event_model(candidates, biomarker_indices, rule, rng, use_kde)
    assessment = evaluate_event_sequence(
        candidates, biomarker_indices, bootstraps.range_width, rng, job.evaluate_split(options)
    )
    orders_by_method = {
        "MCMC": mcmc_orders,
        "bootstrap": bootstraps.orders,
        "cross-validation": cross_validation.orders,
    }

    visits, stage_table = tables.build_stage_tables(cohort, model, full_sample)
    adjusted_biomarkers = pd.DataFrame(
        model.scaler.transform(full_sample) * np.sign(model.scaler.scale), cohort.values.index, biomarker_names
    )
    variables = pd.DataFrame(dict(cohort.covariates) | dict(cohort.clinical_scores), cohort.values.index)
    baseline_variables = variables.loc[cohort.training_visits]
    tables_by_name = {
        "sequence": tables.build_event_sequence_table(biomarker_names, model, orders_by_method, max_likelihood_order),
        "stages": stage_table,
        "biomarkers": tables.build_biomarker_table(cohort.values.columns, candidates, biomarker_indices),
        "positional_variance": tables.build_positional_variance_table(orders_by_method, biomarker_names, model.order),
        "accuracy": pd.DataFrame(
            [{"threshold": np.median(cross_validation.thresholds), **asdict(cross_validation.metrics)}]
        ),
        "demographics": summarise_demographics(
            baseline_variables, cohort.visits.loc[cohort.training_visits, "group"], demographic_tests
        ),
        **tables.build_progression_check_tables(cohort, visits, adjusted_biomarkers),
    }
    if options.has_bootstrap_selection:
        tables_by_name["biomarkers"]["bootstrap_used"] = bootstraps.selection_frequency
    return GroupStagingResult(
        group=cohort.group,
        control=cohort.control,
        features=cohort.features,
        tables=tables_by_name,
        model=model,
        adjusted_biomarkers=adjusted_biomarkers.loc[cohort.training_visits],
        visits=visits,
        clinical_scores=cohort.clinical_scores.reindex(visits.index),
        baseline_variables=baseline_variables,
        assessment=assessment,
        top_biomarkers=cohort.values.columns[rank_significant_biomarkers(candidates, biomarker_indices)].tolist(),
    )
