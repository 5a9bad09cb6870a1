"""All that a plugin imports from the core."""

from astroinfer.comparison.discrepancies import (
    MAX_NOISE_RATIO,
    check_counts,
    check_residuals,
    check_upper_limit,
)
from astroinfer.comparison.replicate_tests import check_replicates
from astroinfer.errors import InputError
from astroinfer.inference.block_density import BlockDensity
from astroinfer.inference.convergence import (
    ConvergenceReport,
    ConvergenceThresholds,
    StoppingCriteria,
    check_convergence,
    check_object_convergence,
    diagnose_draws,
    get_min_ess,
    sample_until_converged,
)
from astroinfer.inference.importance.bridge_sampling import Evidence, bridge
from astroinfer.inference.importance.kernel_lattice import KernelLattice, contract_axes
from astroinfer.inference.importance.linear_proposals import (
    LOGISTIC_SCALE,
    draw_logistic,
    draw_truncated_logistic,
    factor_gram_matrices,
    solve_transposed,
)
from astroinfer.inference.importance.population_monte_carlo import adaptive_importance
from astroinfer.inference.importance.weights import ImportanceWeights
from astroinfer.inference.independent_objects import (
    WeightedDraws,
    compare_marginals,
    fit_objects,
    has_few_draws,
    make_object_rng,
    pool_objects,
)
from astroinfer.inference.kernel import ImportanceKernel, IncrementalKernel, Kernel
from astroinfer.inference.mcmc.coreset_hmc import CoresetHMCKernel
from astroinfer.inference.mixture_fitting import compute_moments, fit_mixture
from astroinfer.inference.model_selection import ModelSelection, Variant, Variants, average_draws
from astroinfer.inference.optimize.block_mode_search import search_block_modes
from astroinfer.inference.optimize.finite_difference import find_mode_by_differences, refine_mode
from astroinfer.inference.optimize.lbfgs import find_mode_by_lbfgs
from astroinfer.inference.optimize.newton import build_laplace_mode, find_mode
from astroinfer.inference.optimize.scoring import maximise_by_scoring
from astroinfer.inference.resampling import (
    compute_weights_ess,
    resample_systematic,
    select_systematic,
    subsample_by_weight,
)
from astroinfer.inference.results import InferenceResult
from astroinfer.inference.sampler import Sampler, SamplerResult
from astroinfer.inference.smc.adaptive_blocks import AdaptiveBlockSMC
from astroinfer.inference.smc.tempering import TemperingResult, run_tempering
from astroinfer.inference.student_t_mixture import PiecewiseConstantDensity, StudentTMixture
from astroinfer.inference.target import Target
from astroinfer.model.correlated import Correlated
from astroinfer.model.definition import (
    Case,
    Draws,
    Methods,
    Model,
    Option,
    Problem,
    Structure,
    real_number,
    whole_number,
    yes_or_no,
)
from astroinfer.model.dependent_priors import JointPrior, Tie, compute_log_coupling, parse_dependent_prior
from astroinfer.model.design import Design, Offer
from astroinfer.model.discrepancy import Discrepancy, Replicates
from astroinfer.model.dust_map import query_total_reddening
from astroinfer.model.families import Family
from astroinfer.model.hierarchical.interim_prior_removal import fit_log_prior_quadratic
from astroinfer.model.hierarchical.levels import Levels
from astroinfer.model.hierarchical.likelihood_builder import hierarchy
from astroinfer.model.hierarchical.selection import (
    Drawn,
    Integral,
    Normalised,
    Selection,
    compute_log_limit_probability,
    nodes,
)
from astroinfer.model.hierarchical.selection_quadrature import Condenser
from astroinfer.model.likelihood import Data, Likelihood, Params
from astroinfer.model.modes import Mode, ModeSearchResult, deduplicate_modes
from astroinfer.model.names import by_base
from astroinfer.model.parameters import Parameter, applicable, resolve
from astroinfer.model.posterior import Posterior
from astroinfer.model.priors import Density, Prior
from astroinfer.model.space import Chart, Space
from astroinfer.registry.hookspecs import hookimpl
from astroinfer.reporting.corner_plot import corner_plot
from astroinfer.reporting.figures import COLOURS, literal, new_figure
from astroinfer.runs.diagnostics import ConvergenceDiagnostics, compute_diagnostics, unwrap
from astroinfer.runs.objects import Objects, intervals
from astroinfer.runs.run import Average, Run
from astroinfer.runs.skymap import SkyMap, pixel_of
from astroinfer.runs.summary import QUANTILES, statistics
from astroinfer.runtime.checkpoints import run_checkpointed_step as checkpointed
from astroinfer.runtime.compilation import bucket, compiled, pad, tight_loop
from astroinfer.runtime.executor import seeded_map
from astroinfer.runtime.threads import thread_map
from astroinfer.tables.distances import DISTANCE_NAMES, DISTANCE_ROLES, distance_column, kpc_of, modulus_of
from astroinfer.tables.positions import ICRS_TO_GALACTIC, POSITION, galactic, sky_angles, unit_vectors
from astroinfer.tables.roles import Dataset, Role

__all__ = [
    "COLOURS",
    "DISTANCE_NAMES",
    "DISTANCE_ROLES",
    "ICRS_TO_GALACTIC",
    "LOGISTIC_SCALE",
    "MAX_NOISE_RATIO",
    "POSITION",
    "QUANTILES",
    "AdaptiveBlockSMC",
    "Average",
    "BlockDensity",
    "Case",
    "Chart",
    "Condenser",
    "ConvergenceDiagnostics",
    "ConvergenceReport",
    "ConvergenceThresholds",
    "CoresetHMCKernel",
    "Correlated",
    "Data",
    "Dataset",
    "Density",
    "Design",
    "Discrepancy",
    "Drawn",
    "Draws",
    "Evidence",
    "Family",
    "ImportanceKernel",
    "ImportanceWeights",
    "IncrementalKernel",
    "InferenceResult",
    "InputError",
    "Integral",
    "JointPrior",
    "Kernel",
    "KernelLattice",
    "Levels",
    "Likelihood",
    "Methods",
    "Mode",
    "ModeSearchResult",
    "Model",
    "ModelSelection",
    "Normalised",
    "Objects",
    "Offer",
    "Option",
    "Parameter",
    "Params",
    "PiecewiseConstantDensity",
    "Posterior",
    "Prior",
    "Problem",
    "Replicates",
    "Role",
    "Run",
    "Sampler",
    "SamplerResult",
    "Selection",
    "SkyMap",
    "Space",
    "StoppingCriteria",
    "Structure",
    "StudentTMixture",
    "Target",
    "TemperingResult",
    "Tie",
    "Variant",
    "Variants",
    "WeightedDraws",
    "adaptive_importance",
    "applicable",
    "average_draws",
    "bridge",
    "bucket",
    "build_laplace_mode",
    "by_base",
    "check_convergence",
    "check_counts",
    "check_object_convergence",
    "check_replicates",
    "check_residuals",
    "check_upper_limit",
    "checkpointed",
    "compare_marginals",
    "compiled",
    "compute_diagnostics",
    "compute_log_coupling",
    "compute_log_limit_probability",
    "compute_moments",
    "compute_weights_ess",
    "contract_axes",
    "corner_plot",
    "deduplicate_modes",
    "diagnose_draws",
    "distance_column",
    "draw_logistic",
    "draw_truncated_logistic",
    "factor_gram_matrices",
    "find_mode",
    "find_mode_by_differences",
    "find_mode_by_lbfgs",
    "fit_log_prior_quadratic",
    "fit_mixture",
    "fit_objects",
    "galactic",
    "get_min_ess",
    "has_few_draws",
    "hierarchy",
    "hookimpl",
    "intervals",
    "kpc_of",
    "literal",
    "make_object_rng",
    "maximise_by_scoring",
    "modulus_of",
    "new_figure",
    "nodes",
    "pad",
    "parse_dependent_prior",
    "pixel_of",
    "pool_objects",
    "query_total_reddening",
    "real_number",
    "refine_mode",
    "resample_systematic",
    "resolve",
    "run_tempering",
    "sample_until_converged",
    "search_block_modes",
    "seeded_map",
    "select_systematic",
    "sky_angles",
    "solve_transposed",
    "statistics",
    "subsample_by_weight",
    "thread_map",
    "tight_loop",
    "unit_vectors",
    "unwrap",
    "whole_number",
    "yes_or_no",
]
