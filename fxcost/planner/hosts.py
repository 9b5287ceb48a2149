"""The machines that a mesh fills, and what their processes keep in the hosts' memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fxcost.records.mesh import Mesh

HOST_SHARE = 0.75  # of a host, up to which activations fill it. CUDA rounds each pinned tensor up to a power of two


class Hosts(NamedTuple):
    """Machines that hold the same ranks are listed once."""

    processes: np.ndarray  # [machine, rank]
    memory: np.ndarray  # [machine]

    @classmethod
    def of(cls, mesh: Mesh, memory: Sequence[int]) -> "Hosts":
        """`memory` is that of each rank's host."""
        processes = np.array(mesh.machines())
        return cls(processes, np.where(processes > 0, memory, np.inf).min(axis=1))

    def lack(self, held: np.ndarray) -> np.ndarray:
        """[case]: the most that a machine lacks, as a share of its memory. A process has `held` [rank, case]."""
        return np.maximum((self.processes @ held / self.memory[:, None]).max(axis=0) - 1, 0)

    def fullest(self, held: Sequence[int]) -> tuple[int, int]:
        """The bytes that the machine with the least to spare needs, and has."""
        needed = self.processes @ np.array(held)
        at = int((needed - self.memory).argmax())
        return int(needed[at]), int(self.memory[at])

    @property
    def rooms(self) -> np.ndarray:
        """[rank]: the bytes up to which activations may fill a process's share of its machine."""
        shares = self.memory / self.processes.sum(axis=1)
        return HOST_SHARE * np.where(self.processes > 0, shares[:, None], np.inf).min(axis=0)
