"""Why a solve or a search failed. Traced code carries these as int32 arrays."""

from enum import IntEnum


class Status(IntEnum):
    """The outcome of an ODE solve or of a search for a mode. Zero is success."""

    OK = 0
    MAX_STEPS = 1
    STEP_TOO_SMALL = 2
    NOT_FINITE = 3
    BAD_TIMES = 4
    BAD_SUBJECT = 5
    WRONG_JACOBIAN = 6
    NOT_CONVERGED = 7
    NOT_A_MINIMUM = 8
    WRONG_STRUCTURE = 9
    BAD_DOSE = 10
    NO_STEADY_STATE = 11

    @property
    def advice(self) -> str:
        """What happened and what to try, as a sentence."""
        return _ADVICE[self]

    @property
    def is_mistake(self) -> bool:
        """Whether the cause lies in the call, so that concrete inputs raise an error for it."""
        return self in (
            Status.BAD_TIMES,
            Status.BAD_SUBJECT,
            Status.WRONG_JACOBIAN,
            Status.WRONG_STRUCTURE,
        )


_ADVICE = {
    Status.OK: "It succeeded.",
    Status.MAX_STEPS: (
        "The ODE solver ran out of steps. Raise `max_steps`, or tighten the priors if they allow "
        "implausibly fast dynamics."
    ),
    Status.STEP_TOO_SMALL: (
        "The ODE solver's step shrank to nothing: the solution blows up or leaves the domain of "
        "`rhs`. Keep the priors away from such values."
    ),
    Status.NOT_FINITE: (
        "An input, or the function at the starting point, is NaN or infinite. Look for an "
        "overflow, a division by zero, or a logarithm or root of a negative number."
    ),
    Status.BAD_TIMES: (
        "A time is NaN, infinite, before `t0`, or too large for its floating-point type to resolve."
    ),
    Status.BAD_SUBJECT: "An entry of `subject` is negative, or not below the number of subjects.",
    Status.WRONG_JACOBIAN: "`rhs_jacobian` disagrees with the derivative of `rhs`.",
    Status.BAD_DOSE: (
        "A dose is before `t0`, has no such compartment or subject, or has a lag, rate, duration "
        "or bioavailability that is negative or NaN; or a steady state's lag and infusion last "
        "more than five intervals. Give these parameters priors on the positive numbers."
    ),
    Status.NO_STEADY_STATE: (
        "Repeating a dose leads to no steady state: elimination is saturated, or a state only "
        "accumulates or is conserved. Leave such states out, or write the doses out in full."
    ),
    Status.NOT_CONVERGED: (
        "The search for a mode did not converge. Raise `max_steps`, start closer, or check that "
        "the objective is bounded below."
    ),
    Status.NOT_A_MINIMUM: (
        "The search stopped where the curvature is not positive definite. Check that the unknowns "
        "are identified."
    ),
    Status.WRONG_STRUCTURE: (
        "The Hessian has an entry outside its assumed sparsity pattern. Declare a wider structure."
    ),
}
