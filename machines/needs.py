"""What a job needs of a machine, and the terms on which it may be given one."""

from dataclasses import dataclass

from pydantic import BaseModel

from nodeagent.protocol.specs import Precision


class Needs(BaseModel):
    """These are the job's own, whoever awaits it."""

    gpu_mib: int = 0  # on each GPU
    # In its place, by what a GPU computes in when it is left to choose: one without bf16 may need fp32.
    gpu_mib_by_card: dict[Precision, int] = {}
    cpu_mib: int = 0  # of RAM, when it runs on a CPU
    ram_mib: int = 0  # of RAM, beside each GPU
    disk_mib: int = 0
    gpus: int = 1  # more than one are all in one machine
    programs: list[str] = []
    own_machine: bool = False  # it reads a folder on the machine, which is for the machine's owner alone
    gpu_only: bool = False
    began_on_gpu: bool = False
    prefers_cpu: bool = False  # a GPU would only stand idle
    yields: bool = False  # it is stopped when other work waits for its device
    private: bool = False  # it may not go to another owner's shared machine
    trusted: bool = False  # only a machine that staff trust will do
    # It shares a device with any other work that memory allows, but for a job with the same word here.
    beside: str = ""
    if_too_large: str = ""  # advice for its owner, while it waits for GPU memory
    advised_mib_by_card: dict[Precision, int] = {}  # what it would need, if that advice were taken

    def gpu_mib_on(self, card: Precision) -> int:
        return self.gpu_mib_by_card.get(card, self.gpu_mib)

    def mib_on(self, gpu: bool, card: Precision) -> int:
        return self.gpu_mib_on(card) if gpu else self.cpu_mib

    def gpu_memory_words(self, card: Precision) -> str:
        return "GPU memory" if self.gpu_mib_on(card) == self.gpu_mib else "GPU memory in fp32"

    def advice_for(self, card: Precision, card_mib: int) -> str:
        return self.if_too_large if self.advised_mib_by_card.get(card, 0) <= card_mib else ""


@dataclass(frozen=True)
class Terms:
    """Where a job may run and at whose cost, as one of those who await it has it. They are never stored, so
    they follow whoever awaits the job now."""

    payer: int = 0  # the job under which the cost is counted, if not this one
    cap: float | None = None  # on all that is counted under the payer
    share: float = 1  # of the cap, beyond which this job's attempts get nothing; a launch may use it all
    unpriced_is_free: bool = False  # otherwise a cap keeps it from a machine that has no price
    machine: str = ""  # NAME, or OWNER/NAME for one that is shared
    launch: str = ""  # PLATFORM:GPU, where the hub starts a machine while the job waits for one
    launched_for: int = 0  # the job whose launched machines it may use
    began_on_gpu: bool = False
    allow_cpu: bool = False  # the owner's word, which outweighs having begun on a GPU, or asking for one
    proven: frozenset[int] = (
        frozenset()
    )  # machines known to have its files; while one is there, no other will do
