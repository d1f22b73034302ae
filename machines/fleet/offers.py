"""What an owner lets a machine do: whether it takes jobs, on which devices, and with how much memory."""

from machines import wake
from machines.jobs import moves
from machines.models import Machine
from nodeagent.protocol.errors import Refusal


def pause(machine: Machine, paused: bool) -> None:
    """A paused machine snapshots its jobs, which go back to the queue."""
    machine.paused = paused
    machine.save(update_fields=["paused"])
    _changed(machine)


def offer(machine: Machine, key: str, offered: bool, keep_free_mib: int) -> None:
    if not machine.devices.filter(key=key).update(offered=offered, keep_free_mib=keep_free_mib):
        raise Refusal(f"{machine} has no device {key}.", 404)
    _changed(machine)


def _changed(machine: Machine) -> None:
    wake.machine(machine.pk)
    wake.owner(machine.owner_id)
    moves.place_soon()
