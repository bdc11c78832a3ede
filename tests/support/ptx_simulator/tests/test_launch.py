"""The launch's own checks, its report, the parser and the tensor-map encoder."""

import numpy as np
import pytest

from support.ptx_simulator import SimulatorError, encode_tensor_map, launch


def run_ptx(body, data=None, directives="", **options):
    """Runs PTX in which %t is the thread's index, %own points at data[t], and %base at dynamic shared memory."""
    data = np.zeros(32, np.int32) if data is None else data
    ptx = f""".version 8.0
        .target sm_90a
        .address_size 64
        .extern .shared .align 16 .b8 shared[];
        .entry probe(.param .u64 data) {directives} {{
        .reg .b32 %t, %base, %r<4>; .reg .b64 %own; .reg .pred %p;
        mov.u32 %t, %tid.x; mov.u32 %base, shared; ld.param.u64 %own, [data]; mad.wide.u32 %own, %t, 4, %own;
        {body}
        ret; }}"""
    defaults = {
        "entry": "probe",
        "grid": (1, 1, 1),
        "block": (32, 1, 1),
        "shared_bytes": 8192,
        "parameters": data.ctypes.data.to_bytes(8, "little"),
        "memory": [data],
    }
    return launch(ptx, **defaults | options)


BODY_LINE = 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"entry": "other"}, r"no entry named 'other'; it has \['probe'\]"),
        ({"grid": (1, 65536, 1)}, r"grid \(1, 65536, 1\) is outside"),
        ({"grid": (0, 1, 1)}, r"grid \(0, 1, 1\) is outside"),
        ({"block": (64, 32, 1)}, r"exceeds 1024 threads"),
        ({"directives": ".maxntid 16, 1, 1"}, r"exceeds .maxntid"),
        ({"directives": ".reqntid 64"}, r"differs from .reqntid"),
        ({"shared_bytes": 227 * 1024 + 1}, r"232449 bytes of shared memory are outside"),
        ({"parameters": bytes(4)}, r"takes 8 bytes of parameters, and got 4"),
        ({"memory": [np.zeros(8)[::2]]}, r"memory\[0\] is not contiguous"),
        ({"body": "add.cc.u32 %r0, %t, 1;"}, r"unknown opcode.*\n  line 8 `add.cc.u32 %r0, %t, 1;`"),
        ({"body": "mov.u32 %r0, %smid;"}, r"line 8 `mov.u32 %r0, %smid;`: an operand is undeclared"),
        ({"body": "setmaxnreg.dec.sync.aligned.u32 24;", "block": (128, 1, 1)}, r"set launch bounds"),
        ({"body": "again: bra again;"}, r"endless loop"),
    ],
)
def test_refusal(options, message):
    with pytest.raises(SimulatorError, match=message):
        run_ptx(**{"body": ""} | options)


def test_names_are_scoped_to_their_braces():
    data = np.zeros(32, np.int32)
    count_to_t = """{ .reg .b32 %r1; mov.u32 %r1, 0;
        again: setp.ge.u32 %p, %r1, %t; @%p bra done; add.u32 %r1, %r1, 1; add.u32 %r0, %r0, 1; bra again; done: }"""
    body = f"mov.u32 %r0, 0; mov.u32 %r1, 100; {count_to_t * 2} add.u32 %r0, %r0, %r1; st.u32 [%own], %r0;"
    run_ptx(body, data)
    np.testing.assert_array_equal(data, 100 + 2 * np.arange(32))


def test_lanes_branch_through_a_table_and_meet_again():
    data = np.zeros(32, np.int32)
    body = """rem.u32 %r0, %t, 3; targets: .branchtargets zero, one, two; brx.idx %r0, targets;
        zero: mov.u32 %r1, 10; join: shfl.sync.bfly.b32 %r1, %r1, 1, 31, -1; st.global.u32 [%own], %r1; ret;
        one: mov.u32 %r1, 11; bra join; two: mov.u32 %r1, 12; bra join;"""
    report = run_ptx(body, data)
    np.testing.assert_array_equal(data, 10 + (np.arange(32) ^ 1) % 3)
    assert report.instructions["shfl.sync.bfly.b32"] == 1


def test_instructions_are_counted_by_the_warp_and_only_where_a_guard_holds():
    report = run_ptx("setp.lt.u32 %p, %t, 40; @%p xor.b32 %r0, %t, 1;", grid=(3, 1, 1), block=(128, 1, 1))
    assert (report.instructions["setp.lt.u32"], report.instructions["xor.b32"]) == (3 * 4, 3 * 2)


@pytest.mark.parametrize(
    ("instruction", "stride", "excess"),
    [
        ("ld.shared.u32 %r1, [%r0]", 0, 0),
        ("ld.shared.u32 %r1, [%r0]", 4, 0),
        ("ld.shared.u32 %r1, [%r0]", 8, 1),
        ("ld.shared.u32 %r1, [%r0]", 128, 31),
        ("ld.shared.u32 %r1, [%r0]", 132, 0),
        ("st.shared.u8 [%r0], %t", 1, 0),
        ("st.shared.u16 [%r0], %t", 64, 15),
        ("st.shared.v2.u32 [%r0], {%t, %t}", 8, 0),
        ("st.shared.v2.u32 [%r0], {%t, %t}", 16, 2),
        ("st.shared.v4.u32 [%r0], {%t, %t, %t, %t}", 16, 0),
        ("st.shared.v4.u32 [%r0], {%t, %t, %t, %t}", 64, 12),
        ("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r0, %r1, %r2, %r3}, [%r0]", 128, 28),
        ("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r0, %r1, %r2, %r3}, [%r0]", 144, 0),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [%r0]", 128, 7),
        ("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%r0], {%t, %t}", 32, 2),
        ("cp.async.cg.shared.global [%r0], [%own], 16, 0; cp.async.wait_all", 32, 4),
    ],
)
def test_bank_conflicts(instruction, stride, excess):
    report = run_ptx(f"mad.lo.u32 %r0, %t, {stride}, %base; {instruction};", grid=(2, 1, 1))
    assert report.bank_conflicts == {BODY_LINE: (instruction.split()[0], 2, 2 * excess)}


TENSOR_MAP = {
    "data_type": 9,
    "address": 4096,
    "dims": (128, 100, 3),
    "strides": (256, 25600),
    "box": (64, 128, 1),
    "element_strides": (1, 1, 1),
    "interleave": 0,
    "swizzle": 3,
    "l2_promotion": 2,
    "oob_fill": 0,
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data_type": 16}, "data_type must be"),
        ({"swizzle": 7}, "swizzle must be"),
        ({"address": 4104}, "multiple of 16"),
        ({"dims": (1,) * 6}, "rank must be 1 to 5"),
        ({"dims": (128, 0, 3)}, "dims must each be 1"),
        ({"dims": (128, 2**32 + 1, 3)}, "dims must each be 1"),
        ({"strides": (2, 256, 25600)}, "takes 2 strides"),
        ({"strides": (264, 25600)}, "multiples of 16"),
        ({"strides": (256, 2**40)}, r"below 2\*\*40"),
        ({"box": (64, 257, 1)}, "box must each be 1 to 256"),
        ({"box": (60, 128, 1)}, "multiple of 16 bytes, got 120"),
        ({"swizzle": 2}, "more than the 64 of the swizzle"),
        ({"element_strides": (1, 9, 1)}, "element_strides must each be 1 to 8"),
        ({"interleave": 2}, "needs the 32-byte swizzle"),
        ({"data_type": 1, "oob_fill": 1}, "needs a floating-point"),
    ],
)
def test_encoder_limit(change, message):
    assert len(encode_tensor_map(**TENSOR_MAP)) == 128
    with pytest.raises(SimulatorError, match=message):
        encode_tensor_map(**TENSOR_MAP | change)
