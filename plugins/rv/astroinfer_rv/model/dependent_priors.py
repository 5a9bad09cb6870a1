"""The ties and joint priors that the kernel and the transforms implement."""

from astroinfer.sdk import InputError, JointPrior, Problem, Tie, parse_dependent_prior

_TIED_NAMES = ("offset", "jitter", "activity")
_JOINT_PLANET_NAMES = ("period", "t_conj", "t_peri")
_JOINT_OTHER_NAMES = (*_TIED_NAMES, "slope", "curvature")


def check_dependent_priors(problem: Problem) -> Problem:
    """Return `problem`, or raise `InputError` if it has a tie or a joint prior that is not implemented."""
    for name, specification in problem.priors.items():
        prior, base = parse_dependent_prior(specification), name.partition("[")[0]
        if isinstance(prior, Tie) and not (base in _TIED_NAMES and prior.source.partition("[")[0] == base):
            raise InputError(
                f"The prior of {name} ({prior}) is neither a number, a distribution nor a tie that rv "
                f"supports. It ties two elements of one of {', '.join(_TIED_NAMES)}, as in "
                "jitter[j]=jitter[k]."
            )
        if isinstance(prior, JointPrior):
            bases, _, indices = zip(*(member.partition("[") for member in prior.names), strict=True)
            is_ephemeris = set(bases) <= set(_JOINT_PLANET_NAMES) and len(set(indices)) == 1
            if not (is_ephemeris or set(bases) <= set(_JOINT_OTHER_NAMES)):
                raise InputError(
                    f"rv does not support a joint prior on {', '.join(prior.names)}. It supports one on a "
                    f"planet's period and t_conj or t_peri, or on any of {', '.join(_JOINT_OTHER_NAMES)}."
                )
    return problem
