"""What fxcost's own rewrites have in common."""

from torch.fx.passes.infra.pass_base import PassBase


class OwnRewrite(PassBase):
    """A pass that leaves the graph's results as they were, up to rounding, and that a saved plan can make again."""

    @property
    def options(self) -> dict[str, object]:
        """The keywords that make this pass again, on whichever machine runs the plan."""
        return {}
