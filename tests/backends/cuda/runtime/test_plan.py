import jax
import numpy as np
import pytest
from jax.extend.mlir import ir

from jax_attn._backends.cuda.plan import TARGET, Plan, find_launches
from support.cuda.toy_kernels import add_scaled, kernel_of, scale

pytestmark = pytest.mark.interface

X = np.arange(40, dtype=np.float32)


def two_launches(x):
    plan = Plan()
    source, middle, output = plan.input(x), *(plan.output(x.shape, x.dtype, zeroed=True) for _ in range(2))
    add_scaled(plan, source, middle, 2, threads=64, shared_bytes=100)
    add_scaled(plan, middle, output, 3)
    return plan.run()[output]


def custom_calls(module):
    calls = []

    def visit(operation):
        if operation.name == "stablehlo.custom_call":
            calls.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return calls


def test_a_plan_lowers_for_cuda_to_one_call_that_holds_its_cubins():
    traced = jax.jit(two_launches).trace(X)
    module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    (call,) = custom_calls(module)
    assert call.attributes["call_target_name"].value == TARGET
    launches = call.attributes["mhlo.backend_config"]["launches"]
    for number, launch in enumerate(find_launches(traced.jaxpr)):
        assert launches[str(number)]["cubin"].value_bytes == launch.kernel.cubin
    assert len(launches) == 2


def test_an_exported_program_keeps_its_plan():
    checks = [jax.export.DisabledSafetyCheck.custom_call(TARGET)]
    exported = jax.export.export(jax.jit(scale), platforms=["cuda"], disabled_checks=checks)(X)
    module = jax.jit(exported.call).trace(X).lower(lowering_platforms=("cuda",)).compiler_ir()
    (call,), (launch,) = custom_calls(module), find_launches(jax.make_jaxpr(scale)(X))
    assert call.attributes["mhlo.backend_config"]["launches"]["0"]["cubin"].value_bytes == launch.kernel.cubin


def test_the_handler_is_registered_where_the_gpu_plugin_looks():
    from jaxlib import xla_client

    if "CUDA" in xla_client._custom_callback_handler:
        pytest.skip("the GPU plugin has already taken the queue")
    (stages,) = [handler for name, handler, *_ in xla_client._custom_callback["CUDA"] if name == TARGET]
    assert set(stages) == {"prepare", "execute"}


def test_launches_are_found_inside_other_primitives():
    jaxpr = jax.make_jaxpr(lambda x: jax.lax.map(jax.jit(two_launches), x))(X[None])
    found = [
        (launch.kernel.name, launch.blocks, launch.threads, launch.shared_bytes) for launch in find_launches(jaxpr)
    ]
    assert found == [("add_scaled", 1, 64, 100), ("add_scaled", 2, 32, 0)]


def test_plans_are_equal_when_they_do_the_same():
    def frozen(factor):
        return jax.make_jaxpr(lambda x: scale(x, factor))(X).eqns[0].params["plan"]

    assert len({frozen(2), frozen(2.0), frozen(3)}) == 2


def test_a_plan_with_no_blocks_makes_no_custom_call():
    lowered = jax.jit(scale).trace(X[:0]).lower(lowering_platforms=("cuda",))
    assert not custom_calls(lowered.compiler_ir())
    assert lowered.out_info.shape == (0,)


@pytest.mark.parametrize("change", [{"blocks": -1}, {"blocks": 2**31}, {"threads": 1025}, {"shared_bytes": -1}])
def test_a_launch_beyond_every_gpus_limits_is_refused(change):
    ((name, value),) = change.items()
    with pytest.raises(ValueError, match=f"but got .*{name}={value}"):
        Plan().launch(kernel_of("k", {}), **{"blocks": 1, "threads": 1, "shared_bytes": 0} | change, parameters={})


def test_parameters_that_the_kernel_was_not_compiled_for_are_refused():
    with pytest.raises(ValueError, match="k does not take these 4 bytes"):
        Plan().launch(kernel_of("k", {}), blocks=1, threads=1, shared_bytes=0, parameters={"n": np.int32(1)})


def test_a_buffer_of_another_plan_is_refused():
    plan = Plan()
    with pytest.raises(ValueError, match="belongs to another plan"):
        add_scaled(plan, Plan().input(X), plan.output(X.shape, X.dtype), 2)
