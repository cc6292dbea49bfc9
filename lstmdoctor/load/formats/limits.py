"""How much a file may ask of the reader. docs/checkpoints.md lists these limits."""

from pathlib import Path

from lstmdoctor.errors import InputError

MIB = 2**20
MAX_UNPACKED = 16 * 1024 * MIB
MAX_INFLATION = 50  # weights hardly compress, and tied ones repeat a few times at most
ANY_INFLATION_BELOW = 32 * MIB
MAX_NESTING = 200  # a pickled module spends three levels on each level of submodules
HDF5_SECONDS = 15  # and one more for each 10 MiB; a sound file takes a fraction of one
MAX_PARTS = 100_000  # of one model: its tensors and modules


def check_unpacked(size: int, path: Path) -> None:
    if size > MAX_UNPACKED:
        raise InputError(f"{path} unpacks to {size // MIB:,} MiB; the limit is {MAX_UNPACKED // MIB:,} MiB")
    if size > max(ANY_INFLATION_BELOW, MAX_INFLATION * path.stat().st_size):
        raise InputError(
            f"{path} unpacks to {size // MIB:,} MiB; the limit is {MAX_INFLATION} times its size"
        )


def check_nesting(depth: int, path: Path) -> None:
    if depth > MAX_NESTING:
        raise InputError(f"{path} nests its contents deeper than the limit of {MAX_NESTING} levels")


def check_parts(count: int, path: Path) -> None:
    if count > MAX_PARTS:
        raise InputError(f"{path} holds more than the limit of {MAX_PARTS:,} tensors and modules")
