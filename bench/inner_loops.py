"""Estimates the kernels' inner loops with llvm-mca, for processors that are not at hand.

It finds each kernel's loops in the compiled objects of src/backends/cpu/isa. A loop's share is the cycles
that its products would take alone, over those that it takes. In the model, no load misses the L1 cache.
"""

import argparse
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

# The multiply-adds of each instruction that is a product, on 128 bits for Arm and on 256 for x86-64.
PRODUCTS = {
    "smlal": 4, "smlal2": 4, "smull": 8, "smull2": 8, "sdot": 16, "smmla": 32, "usmmla": 32, "ummla": 32,
    "vpmaddwd": 16, "vpdpwssd": 16, "vpmaddubsw": 32, "vpdpbusd": 32,
}  # fmt: skip
# The functions that run whole tiles of rows, and how many of a loop's products make one of the kernel's.
KERNELS = {
    "16-bit matrices": (r"SliceProduct<Fixed16, 1, Fixed12>::run<[56]>", 1),
    "16-bit matrices, in bytes": (r"SliceProduct<Split16, 1, Fixed12>::run<6>", 4),
    "16-bit scores": (r"ScoreProduct<Fixed16\b.*::run<[56]>", 1),
    "16-bit scores, in bytes": (r"ScoreProduct<Split16\b.*::run<6>", 4),
    "16-bit values": (r"ExpandedValueProduct<Fixed16>::run<[56]>", 1),
    "16-bit values, in bytes": (r"ExpandedValueProduct<Split16>::run<6>", 4),
    "12-bit matrices, one row": (r"SliceProduct<Fixed12, 4, Fixed12>::run<1>", 1),
    "int8 matrices": (r"SliceProduct<Fixed8, 1, Fixed8>::run<[56]>", 1),
    "int8 matrices, signed": (r"SliceProduct<Signed8, 1, Fixed8>::run<6>", 1),
    "int8 matrices, paired": (r"SliceProduct<Paired8, 1, Fixed8>::run<6>", 1),
    "int8 scores": (r"ScoreProduct<Fixed8\b.*::run<[56]>", 1),
    "int8 scores, signed": (r"ScoreProduct<Signed8\b.*::run<6>", 1),
    "int8 scores, paired": (r"ScoreProduct<Paired8\b.*::run<6>", 1),
    "int8 values, with scales": (r"(\bValueProduct<ByteValues>|LaneValues<(Fixed8|Signed8)>)::run<[2-6]>", 1),
    "int8 values, with scales, paired": (r"LaneValues<Paired8>::run<4>", 1),
    "Q4_0, with scales": (r"BlockTiles<BlockShape<ByteDot, 32, false> ?>::multiply<[3-6]>", 1),
    "Q4_0, with scales, paired": (r"BlockTiles<BlockShape<PairedDot, 32, false> ?>::multiply<4>", 1),
    "Q4_K, with scales": (r"BlockTiles<BlockShape<ByteDot, 32, true> ?>::multiply<[3-6]>", 1),
    "Q4_K, with scales, paired": (r"BlockTiles<BlockShape<PairedDot, 32, true> ?>::multiply<4>", 1),
    "Q8_0 in 16 bits, with scales": (r"BlockTiles<BlockShape<ShortDot, 32, false> ?>::multiply<[3-6]>", 1),
}
JUMP = re.compile(r"(?:b|b\.\w+|cbn?z|tbn?z|j\w+)\s.*?0x([0-9a-f]+)$")
ITERATIONS = 30


@dataclass(frozen=True)
class Instruction:
    address: int
    text: str

    @property
    def multiply_adds(self) -> int:
        return PRODUCTS.get(self.text.removeprefix("{vex}").split()[0], 0)

    @property
    def target(self) -> int | None:
        return int(jump[1], 16) if (jump := JUMP.match(self.text)) else None


@dataclass(frozen=True)
class Model:
    mca: Path
    triple: str
    cpu: str

    def cycles(self, body: list[Instruction]) -> float:
        """For one more pass, once the pipeline is full."""
        short, long = (self.figure("Total Cycles", body, n * ITERATIONS) for n in (1, 2))
        return (long - short) / ITERATIONS

    def cycles_of_pipes(self, body: list[Instruction]) -> float:
        """For one pass, if no instruction waited for another."""
        return self.figure("Block RThroughput", body, 1)

    def figure(self, name: str, body: list[Instruction], iterations: int) -> float:
        options = [f"-mtriple={self.triple}", f"-mcpu={self.cpu}", f"-iterations={iterations}"]
        source = "\n".join(line.text for line in body if line.target is None)
        report = run([self.mca, *options, "-all-views=false", "-summary-view"], source)
        return float(re.findall(rf"{name}:\s*(\S+)", report)[0])


def run(command: list[str | Path], source: str = "") -> str:
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    if result.returncode or "not a recognized processor" in result.stderr:
        sys.exit(f"{command[0]} failed: {result.stderr[:500]}")
    return result.stdout


def read_functions(listing: str) -> dict[str, list[Instruction]]:
    functions: dict[str, list[Instruction]] = {}
    body: list[Instruction] = []
    for line in listing.replace("farspan::cpu::(anonymous namespace)::", "").splitlines():
        if head := re.match(r"[0-9a-f]+ <(.*)>:$", line):
            body = functions.setdefault(head[1], [])
        elif instruction := re.match(r"\s*([0-9a-f]+):\s+(.*?)\s*(?:(?:<|//|# ).*)?$", line):
            body.append(Instruction(int(instruction[1], 16), instruction[2]))
    return functions


def inner_loops(function: list[Instruction]) -> list[list[Instruction]]:
    """The innermost loops that have products, without any loops inside them that have none."""
    spans = [
        range(line.target, line.address + 1)
        for line in function
        if line.target is not None and function[0].address <= line.target < line.address
    ]
    multiplying = [s for s in spans if any(line.multiply_adds and line.address in s for line in function)]
    loops = []
    for span in multiplying:
        inside = [other for other in spans if other != span and other[0] in span and other[-1] in span]
        body = [x for x in function if x.address in span and not any(x.address in s for s in inside)]
        if not any(other in multiplying for other in inside):
            loops.append(body)
    return loops


def main_loops(functions: dict[str, list[Instruction]], pattern: str) -> list[list[Instruction]]:
    """Those with the most products. They differ in what they prefetch; the others take remainders."""
    loops = [
        loop for name, body in functions.items() if re.search(pattern, name) for loop in inner_loops(body)
    ]
    sizes = [sum(line.multiply_adds for line in loop) for loop in loops]
    return [loop for loop, size in zip(loops, sizes, strict=True) if size == max(sizes)]


def span_of(values: list[float]) -> str:
    low, high = f"{min(values):.0f}", f"{max(values):.0f}"
    return low if low == high else f"{low} to {high}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objects", type=Path, nargs="+", help="such as neon_dot.cpp.o")
    parser.add_argument("--llvm", type=Path, default=Path(), help="the folder of llvm-mca and llvm-objdump")
    parser.add_argument("--cpu", help="llvm-mca's model; neoverse-v2 or alderlake unless given")
    parser.add_argument("--show", metavar="KERNEL", help="print this kernel's loops too")
    arguments = parser.parse_args()

    print("| Object | Kernel | Model | Multiply-adds a cycle | Share of the multiply pipes, % |")
    print("| --- | --- | --- | --- | --- |")
    for file in arguments.objects:
        listing = run([arguments.llvm / "llvm-objdump", "-dC", "--no-show-raw-insn", file])
        triple, cpu = ("aarch64", "neoverse-v2") if "aarch64" in listing[:1000] else ("x86_64", "alderlake")
        model = Model(arguments.llvm / "llvm-mca", triple, arguments.cpu or cpu)
        functions = read_functions(listing)
        found = {
            name: loops for name, (pattern, _) in KERNELS.items() if (loops := main_loops(functions, pattern))
        }
        if not found:
            sys.exit(f"{file} has none of the kernels")
        for name, loops in found.items():
            products = [line for line in loops[0] if line.multiply_adds]
            # Without VNNI, a vpmaddwd among products of bytes only widens their sums.
            widest = max(line.multiply_adds for line in products)
            products = [line for line in products if line.multiply_adds == widest]
            alone = model.cycles_of_pipes(products)
            cycles = [model.cycles(loop) for loop in loops]
            rates = span_of([widest * len(products) / KERNELS[name][1] / each for each in cycles])
            shares = span_of([100 * alone / each for each in cycles])
            print(f"| {file.name} | {name} | {model.cpu} | {rates} | {shares} |")
            for loop in loops if name == arguments.show else []:
                print("\n".join(line.text for line in loop), end="\n\n")


if __name__ == "__main__":
    main()
