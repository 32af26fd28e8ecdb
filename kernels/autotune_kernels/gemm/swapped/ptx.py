"""The single PTX instructions that the kernel needs. An address is an int32 in the shared state space."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def by_one_lane(instruction):
    return f"{{ .reg .pred elected; elect.sync _|elected, -1; @elected {instruction}; }}"


@gluon.jit
def execute(TEXT: gl.constexpr, CONSTRAINTS: gl.constexpr, operands):
    """Execute instructions for their side effects. The operands count from $1, since there must be a result."""
    gl.inline_asm_elementwise(TEXT, CONSTRAINTS, operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def read(TEXT: gl.constexpr):
    """Return $0, which depends only on the thread that asks."""
    return gl.inline_asm_elementwise(TEXT, "=r", [], gl.int32, is_pure=True, pack=1)


@gluon.jit
def shared_base():
    return read("mov.u32 $0, global_smem;")


@gluon.jit
def warp_in_group():
    """The shuffle tells ptxas that all lanes have the same value."""
    return read("{ .reg .b32 w; mov.u32 w, %tid.x; bfe.u32 w, w, 5, 2; shfl.sync.idx.b32 $0, w, 0, 31, -1; }")


@gluon.constexpr_function
def parameter_address(kernel, index):
    return f"{{ .reg .b64 parameter; mov.u64 parameter, {kernel}_param_{index}; cvta.param.u64 $0, parameter; }}"


@gluon.jit
def tensor_maps(KERNEL: gl.constexpr, COUNT: gl.constexpr):
    """Return the addresses of the tensor maps of a kernel whose first arguments are two-dimensional descriptors."""
    maps = ()
    for index in gl.static_range(COUNT):  # Each is five parameters: the map, the shape and the strides.
        maps += (gl.inline_asm_elementwise(parameter_address(KERNEL, 5 * index), "=l", [], gl.int64, True, 1),)
    return maps


@gluon.jit
def prefetch_map(tensor_map):
    execute("prefetch.tensormap [$1];", "=r,l", (tensor_map,))


@gluon.constexpr_function
def init_text(count):
    inits = "".join(f"@elected mbarrier.init.shared::cta.b64 [$1 + {8 * index}], $2;" for index in range(count))
    return f"{{ .reg .pred elected; elect.sync _|elected, -1; {inits} fence.mbarrier_init.release.cluster; }}"


@gluon.jit
def init_barriers(first, COUNT: gl.constexpr, arrivals):
    execute(init_text(COUNT), "=r,r,r", (first, arrivals))


@gluon.jit
def wait(barrier, phase):
    TEXT: gl.constexpr = (
        "{ .reg .pred done; WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [$1], $2; @!done bra.uni WAIT; }"
    )
    execute(TEXT, "=r,r,r", (barrier, phase))


@gluon.jit
def expect(barrier, size):
    execute(by_one_lane("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2"), "=r,r,r", (barrier, size))


@gluon.constexpr_function
def load_text(multicast):
    copy = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    if multicast:
        return by_one_lane(f"{copy}.multicast::cluster [$1], [$2, {{$3, $4}}], [$5], 3")
    return by_one_lane(f"{copy} [$1], [$2, {{$3, $4}}], [$5]")


@gluon.jit
def load_box(address, tensor_map, row, col, barrier, MULTICAST: gl.constexpr):
    """Start a TMA load. A multicast fills the same address, and counts on the same barrier, in both of two programs."""
    execute(load_text(MULTICAST), "=r,r,l,r,r,r", (address, tensor_map, col, row, barrier))


@gluon.jit
def store_box(tensor_map, row, col, address):
    TEXT: gl.constexpr = by_one_lane("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [$1, {$2, $3}], [$4]")
    execute(TEXT, "=r,l,r,r,r", (tensor_map, col, row, address))


@gluon.constexpr_function
def wait_for_stores_text(pending):
    return f"cp.async.bulk.wait_group.read {pending};"


@gluon.jit
def wait_for_stores(PENDING: gl.constexpr):
    execute(wait_for_stores_text(PENDING), "=r", ())


@gluon.jit
def sync_cluster():
    """Wait for every thread of the cluster. Only shared memory is ordered, which spares a fence for the whole GPU."""
    execute("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;", "=r", ())
    execute("barrier.cluster.wait; fence.acquire.sync_restrict::shared::cluster.cluster;", "=r", ())


@gluon.jit
def load_from_rank(addresses, rank):
    """Load fp32 values from another program of the cluster. Each thread must hold runs of four."""
    TEXT: gl.constexpr = (
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, $4, $8;"
        " ld.shared::cluster.v4.f32 {$0, $1, $2, $3}, [remote]; }"
    )
    CONSTRAINTS: gl.constexpr = "=r,=r,=r,=r,r,r,r,r,r,r,r,r"
    return gl.inline_asm_elementwise(TEXT, CONSTRAINTS, [addresses, rank], gl.float32, is_pure=False, pack=4)
