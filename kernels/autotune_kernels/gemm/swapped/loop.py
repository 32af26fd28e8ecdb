"""A warp group's loop over K, as one block of PTX.

The block has a copy of the loop for every height of tile, and jumps to the one that it is asked for. So one binary
serves every token count, and multiplies at most 7 rows of padding. The copies share their accumulators.
"""

import functools

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from autotune_kernels.gemm.swapped.constants import KernelConstants, Listing
from autotune_kernels.gemm.swapped.memory import BLOCK, BLOCK_BYTES, FILLED, FREED, LINE, STRIP, TURNS

MIN_HEIGHT = 16
"""With 8 tokens a thread has four sums, and ptxas moves reads of those ahead of the wait for them."""
_STRIP_SUMS = STRIP.value * BLOCK.value // 128
_OPERANDS = "base", "ring", "stages", "chunk_bytes", "stage", "phase", "first", "steps", "height", "group"


def heights_for(strips: int) -> range:
    """Return the heights that a binary has a loop for. Each adds to the compile time, and eight span a bucket."""
    return range(max(MIN_HEIGHT, strips * STRIP.value - 56), strips * STRIP.value + 1, 8)


def _declarations(D: KernelConstants, results: int) -> str:
    operands = "".join(
        f".reg .b32 {name}; mov.b32 {name}, ${results + index * _STRIP_SUMS};" for index, name in enumerate(_OPERANDS)
    )
    # Lane 0 of each warp frees a stage here, and lane 1 frees it in the other program of a multicast.
    return f"""{operands}
        .reg .b32 lane, rank, freed, barrier, previous, stage_bytes, address, weight, line, low;
        .reg .b32 weights_at, tokens_at, w<{16 * D.ACCUMULATORS}>;
        .reg .b64 weights, tokens;
        .reg .pred ready, frees, started, more, wraps, leads;
        mov.u32 lane, %laneid;
        setp.lt.u32 frees, lane, {D.CLUSTER_M * D.CLUSTER_N};
        mov.u32 rank, %cluster_ctarank;
        xor.b32 rank, rank, lane;
        add.s32 freed, base, {FREED.value};
        {"@frees mapa.shared::cluster.u32 freed, freed, rank;" * (D.CLUSTER_M * D.CLUSTER_N > 1)}
        mul.lo.s32 stage_bytes, chunk_bytes, {D.CHUNKS};
        mul.lo.s32 weight, group, {D.BLOCKS * BLOCK_BYTES.value if D.TURNS == 1 else 0};
        {_fragment_offsets() * D.WEIGHT_IN_REGISTERS}
        setp.ne.b32 started, 0, 0;"""


def _fragment_offsets() -> str:
    """Set `line` to the offset of a thread's first two columns in a block of a TF32 weight. See `sums_layout`."""
    return """
        .reg .b32 thread, part;
        mov.u32 thread, %tid.x;
        and.b32 part, thread, 3; mul.lo.s32 line, part, 0x90;
        bfe.u32 part, thread, 2, 1; shl.b32 part, part, 3; xor.b32 line, line, part;
        bfe.u32 part, thread, 3, 1; shl.b32 part, part, 6; xor.b32 line, line, part;
        bfe.u32 part, thread, 4, 2; shl.b32 part, part, 4; xor.b32 line, line, part;
        bfe.u32 part, thread, 6, 1; shl.b32 part, part, 12; xor.b32 line, line, part;"""


def _descriptor(name: str, address: str, offset: int) -> str:
    """Describe an operand to wgmma: its address, 1024 bytes between groups of 8 lines, and the 128-byte swizzle."""
    return f"add.s32 low, {address}, {(offset >> 4) + 0x10000}; mov.b64 {name}, {{low, 0x40000040}};"


def _block_offset(D: KernelConstants, accumulator: int) -> int:
    """A gated tile has the blocks of `up` after all of B's."""
    matrix, block = divmod(accumulator, D.BLOCKS)
    return int((matrix * D.BLOCK_N // BLOCK.value + block) * BLOCK_BYTES.value)


def _load_fragments(D: KernelConstants) -> str:
    """wgmma cannot transpose TF32, but takes its left operand from registers however they were loaded."""
    text = "add.s32 weights_at, address, weight;"
    for half in range(2):  # Four lines further on, the swizzle flips 64 bytes.
        text += f"xor.b32 low, line, {half * (4 * LINE.value + 64)}; add.s32 low, low, weights_at;"
        for accumulator in range(D.ACCUMULATORS):
            for k in range(4):
                first, offset = 16 * accumulator + 4 * k + 2 * half, _block_offset(D, accumulator) + 8 * k * LINE.value
                text += f"ld.shared.v2.b32 {{w{first}, w{first + 1}}}, [low + {offset}];"
    return text


def _multiply_chunk(D: KernelConstants, height: int) -> str:
    """Return the wgmmas for the chunk at `address`. Each takes 32 bytes of K."""
    shape, transposed = f"m64n{height}k{8 if D.DTYPE == 'tf32' else 16}", D.LAYOUT_B == "N"
    options = "1, 1" if D.DTYPE == "tf32" else f"1, 1, {int(transposed)}, 0"
    text = "bfe.u32 tokens_at, address, 4, 14;"  # A descriptor counts in 16 bytes.
    text += "shr.u32 weights_at, weight, 4; add.s32 weights_at, weights_at, tokens_at;"
    for k in range(4):
        text += _descriptor("tokens", "tokens_at", D.WEIGHT_BYTES + 32 * k)
        for accumulator in range(D.ACCUMULATORS):
            sums = ", ".join(f"sum{accumulator * height // 2 + index}" for index in range(height // 2))
            if D.WEIGHT_IN_REGISTERS:
                left = "{" + ", ".join(f"w{16 * accumulator + 4 * k + index}" for index in range(4)) + "}"
            else:
                offset = _block_offset(D, accumulator) + k * (16 * LINE.value if transposed else 32)
                left, text = "weights", text + _descriptor("weights", "weights_at", offset)
            text += f"""
        wgmma.mma_async.sync.aligned.{shape}.f32.{D.DTYPE}.{D.DTYPE} {{{sums}}}, {left}, tokens, 1, {options};"""
    return text


def _results(D: KernelConstants, height: int) -> str:
    """Move the sums to the block's results, each accumulator of which has room for the greatest height."""
    used, room = height // 2, D.STRIPS * _STRIP_SUMS
    return "".join(
        f"mov.b32 ${accumulator * room + index}, {f'sum{accumulator * used + index}' if index < used else 0};"
        for accumulator in range(D.ACCUMULATORS)
        for index in range(room)
    )


def _loop(D: KernelConstants, height: int) -> str:
    """One step stays in flight while the next is started, unless the next needs its registers."""
    free = "mbarrier.arrive.shared::cluster.b64 _, [previous];"
    chunks = "add.s32 address, address, chunk_bytes;".join([_multiply_chunk(D, height)] * D.CHUNKS)
    if D.WEIGHT_IN_REGISTERS:
        retire = f"wgmma.wait_group.sync.aligned 0; mad.lo.s32 previous, stage, 8, freed; @frees {free}"
    else:
        retire = f"""wgmma.wait_group.sync.aligned 1; and.pred ready, frees, started; @ready {free}
        mad.lo.s32 previous, stage, 8, freed;"""
    pass_turn = f"""setp.eq.u32 leads, lane, 0; xor.b32 barrier, group, 1; mad.lo.s32 barrier, barrier, 8, base;
        @leads mbarrier.arrive.shared::cta.b64 _, [barrier + {TURNS.value}];"""
    return f"""
    HEIGHT_{height}: {{
        .reg .f32 sum<{D.ACCUMULATORS * height // 2}>;
        {"".join(f"mov.b32 sum{index}, 0;" for index in range(D.ACCUMULATORS * height // 2))}
    STEP:
        mad.lo.s32 barrier, stage, 8, base;
        mad.lo.s32 address, stage, stage_bytes, ring;
    WAIT_{height}:
        mbarrier.try_wait.parity.shared::cta.b64 ready, [barrier + {FILLED.value}], phase;
        @!ready bra.uni WAIT_{height};
        {_load_fragments(D) if D.WEIGHT_IN_REGISTERS else ""}
        wgmma.fence.sync.aligned;
        {chunks}
        wgmma.commit_group.sync.aligned;
        {retire}
        setp.eq.b32 started, 0, 0;
        add.s32 stage, stage, 1;
        setp.eq.s32 wraps, stage, stages;
        @wraps mov.b32 stage, 0;
        @wraps xor.b32 phase, phase, 1;
        add.s32 first, first, {D.PARTS};
        setp.lt.s32 more, first, steps;
        @more bra.uni STEP;
        {pass_turn * (D.TURNS > 1)}
        {f"wgmma.wait_group.sync.aligned 0; @frees {free}" * (not D.WEIGHT_IN_REGISTERS)}
        {_results(D, height)}
    }}
        bra.uni DONE;"""


@functools.cache
def write_loop(D: KernelConstants) -> Listing:
    heights = heights_for(D.STRIPS)
    text = f"""{{
        {_declarations(D, D.ACCUMULATORS * D.STRIPS * _STRIP_SUMS)}
        sub.s32 height, height, {heights[0]};
        max.s32 height, height, 0;
        shr.u32 height, height, 3;
    HEIGHTS: .branchtargets {", ".join(f"HEIGHT_{height}" for height in heights)};
        brx.idx.uni height, HEIGHTS;
        {"".join(_loop(D, height) for height in heights)}
    DONE:
    }}"""
    return Listing(text)


@gluon.constexpr_function
def loop_constraints(strips):
    return ",".join(["=f"] * strips * _STRIP_SUMS + ["r"] * (len(_OPERANDS) + 1) * _STRIP_SUMS)


@gluon.constexpr_function
def result_types(strips):
    return (gl.float32,) * strips


@gluon.constexpr_function
def sums_layout(weight_in_registers, columns_first=False):
    """Return the layout of a strip of sums, as tokens by columns, in the order of wgmma's registers.

    A weight that goes through registers may have its columns in any order. In this one a thread loads two at a time,
    and no two lanes meet in a bank. `columns_first` numbers the registers so that they are stored in pairs too.
    """
    second, lanes, warps = (1, (2, 16, 4), (8, 32)) if weight_in_registers else (8, (1, 2, 4), (16, 32))
    return gl.DistributedLinearLayout(
        reg_bases=[*[[1, 0], [0, second]][:: -1 if columns_first else 1], [8, 0], [16, 0]],
        lane_bases=[[2, 0], [4, 0], *([0, column] for column in lanes)],
        warp_bases=[[0, column] for column in warps],
        block_bases=[],
        shape=[STRIP.value, BLOCK.value],
    )


@gluon.jit
def sum_steps(ring, stage, phase, first, steps, height, GROUP: gl.constexpr, D):
    """Consume a tile's steps from the ring, and return the strips of each accumulator in turn."""
    STRIPS: gl.constexpr = D.ACCUMULATORS * D.STRIPS
    # The results take their shape and layout from the operands.
    shaped = gl.zeros((STRIP, BLOCK), gl.int32, sums_layout(D.WEIGHT_IN_REGISTERS))
    operands = ring.base, ring.start, ring.stages.value, ring.chunk_bytes, stage, phase, first, steps, height, GROUP
    return gl.inline_asm_elementwise(
        D.LOOP.text, loop_constraints(STRIPS), operands + (shaped,), result_types(STRIPS), False, STRIP * BLOCK // 128
    )
