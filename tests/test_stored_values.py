"""The stored values and the pattern of a sparse layer never pass for ordinary arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from helpers import assert_trees_close, assert_trees_equal, normal

import jaxsparse
from jaxsparse.nnx import BlockSparseLinear, SemiSparseLinear, SparseLinear

X = normal((4, 16))
LAYERS = {
    "semi": lambda seed=0: SemiSparseLinear(16, 8, rngs=nnx.Rngs(seed)),
    "block": lambda seed=0: BlockSparseLinear(16, 8, (4, 4), 0.5, rngs=nnx.Rngs(seed)),
    "csc": lambda seed=0: SparseLinear(16, 8, 0.5, rngs=nnx.Rngs(seed)),
    "int8": lambda seed=0: SemiSparseLinear(16, 8, quantize=jnp.int8, rngs=nnx.Rngs(seed)),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


@each_layer
def test_a_moving_average_must_leave_the_pattern_out(make):
    layer = make()
    with pytest.raises(TypeError, match=r"only=nnx\.Param"):
        nnx.EMA(layer, decay=0.9).update(layer)
    average = nnx.EMA(layer, decay=0.9, only=nnx.Param)
    average.update(layer)
    assert_trees_close(average.apply_to(layer)(X), layer(X))


@each_layer
def test_the_kernel_reads_as_the_dense_one(make):
    layer = make()
    kernel, dense = layer.kernel, layer.matrix.to_dense()
    assert (kernel.shape, kernel.ndim, kernel.dtype) == ((16, 8), 2, jnp.float32)
    for read in (
        kernel[...],
        kernel.value,
        kernel.get_value(),
        kernel.T.T,
        np.asarray(kernel),
        jnp.copy(kernel),
        1 * kernel,
    ):
        np.testing.assert_array_equal(read, dense)
    assert_trees_close(nnx.jit(lambda layer: X @ layer.kernel)(layer), X @ dense)
    for write in (
        lambda: kernel.set_value(dense),
        lambda: kernel.__setitem__(..., dense),
        lambda: setattr(kernel, "value", dense),
        lambda: setattr(layer, "kernel", 2 * kernel),
        lambda: setattr(layer, "kernel", nnx.Param(layer.matrix.values)),
    ):
        with pytest.raises(TypeError, match=r"cannot be written\. Set layer\.matrix"):
            write()


def test_a_model_that_reads_its_own_kernel_converts_and_trains():
    class Cosine(nnx.Module):
        def __init__(self):
            self.fc = nnx.LinearGeneral(16, (2, 8), use_bias=False, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.fc(x) / jnp.linalg.norm(self.fc.kernel[...], axis=0)

    dense = jaxsparse.prune_model(Cosine())
    sparse = jaxsparse.reformat_model(dense)
    assert_trees_close(sparse(X), dense(X))
    ours, theirs = (nnx.grad(lambda model: model(X).var())(model).fc.kernel[...] for model in (sparse, dense))
    assert_trees_close(ours, jaxsparse.sparsify_like(theirs.reshape(16, 16), sparse.fc.matrix).values)


def test_assigning_a_kernel_ties_two_layers():
    model = nnx.Dict(a=LAYERS["csc"](0), b=LAYERS["csc"](1))
    model.b.kernel = model.a.kernel
    nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param).update(model, nnx.grad(lambda m: m.a(X).var())(model))
    assert model.a.kernel is model.b.kernel
    assert_trees_equal(model.a.matrix, model.b.matrix)


@pytest.mark.parametrize("wrapper", [nnx.WeightNorm, nnx.SpectralNorm])
@each_layer
def test_nnx_normalisers_refuse_a_sparse_layer_before_they_change_it(make, wrapper):
    with pytest.raises(TypeError, match=f"{wrapper.__name__} needs a dense kernel"):
        wrapper(nnx.Sequential(make()), rngs=nnx.Rngs(0))


@pytest.mark.parametrize("wrapper", [nn.WeightNorm, nn.SpectralNorm])
def test_linen_normalisers_refuse_a_sparse_layer(wrapper):
    class Model(nn.Module):
        layer: type

        @nn.compact
        def __call__(self, x):
            options = {"update_stats": False} if wrapper is nn.SpectralNorm else {}
            return jaxsparse.SemiSparseDense(8)(wrapper(self.layer(8))(x, **options))

    assert Model(nn.Dense).init_with_output(jax.random.key(0), X)[0].shape == (4, 8)
    with pytest.raises(TypeError, match=f"{wrapper.__name__} needs a dense kernel"):
        Model(jaxsparse.SemiSparseDense).init(jax.random.key(0), X)


@pytest.mark.parametrize("converted", [False, True])
def test_save_refuses_values_without_their_pattern(converted, tmp_path):
    def make(seed):
        dense = nnx.Linear(16, 8, rngs=nnx.Rngs(seed))
        return nnx.Dict(
            fc=jaxsparse.reformat_model(jaxsparse.prune_model(dense)) if converted else LAYERS["semi"](seed)
        )

    model, other, path = make(0), make(1), tmp_path / "model"
    params, rest = nnx.state(model, nnx.Param, ...)
    for tree in params, {"params": params, "step": 3}, [params, nnx.state(nnx.Dict(other=other.fc))]:
        with pytest.raises(ValueError, match="'fc/kernel' holds the stored values of a sparse layer"):
            jaxsparse.save(path, tree)
    assert not path.exists()
    jaxsparse.save(path, nnx.state(nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)))
    jaxsparse.save(path, {"model": model, "average": params})
    jaxsparse.save(path, (params, rest))
    nnx.update(other, *jaxsparse.load(path, like=nnx.state(other, nnx.Param, ...)))
    assert_trees_equal(other.fc(X), model.fc(X))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_casting_the_float32_leaves_keeps_a_quantized_usable(dtype):
    q = jaxsparse.quantize(jaxsparse.prune(normal((16, 8))), jnp.int8)
    cast = jax.tree.map(lambda leaf: leaf.astype(dtype) if leaf.dtype == jnp.float32 else leaf, q)
    assert_trees_close((X @ cast, cast.to_dense()), (X @ q, q.to_dense()), 2**-7)
