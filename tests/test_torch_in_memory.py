"""from_torch and to_torch, and whole torch layers against their Flax twins."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from helpers import as_dense, assert_trees_close, bitmap, block, csc, csr, normal, pruned, semi, wide
from torch_writers import cutlass

import jaxsparse
from jaxsparse import CSR, Bitmap, BlockSparse, SemiSparse, from_torch, to_flax, to_torch

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")  # torch's, that its layouts are in beta


@pytest.fixture
def place(torch):
    """Puts a tensor or a module where JAX computes, if torch can."""
    torch.manual_seed(0)
    if jax.default_backend() != "cpu" and not torch.cuda.is_available():
        pytest.skip("torch has no GPU")
    return lambda x: x.to("cpu" if jax.default_backend() == "cpu" else "cuda")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int8", "bool", "float8_e4m3fn", "complex64"])
def test_dense_tensors_are_copied_unless_asked(dtype, torch, place):
    tensor = place(torch.eye(64)).to(getattr(torch, dtype))
    array = from_torch(tensor, copy=False)
    assert array.dtype == dtype
    assert array.unsafe_buffer_pointer() == tensor.data_ptr() == to_torch(array, copy=False).data_ptr()
    assert tensor.data_ptr() not in (from_torch(tensor).unsafe_buffer_pointer(), to_torch(array).data_ptr())
    for view in tensor[1:, ::2], tensor[:1].expand(3, 64), tensor[0, 0], tensor[:0]:
        back = to_torch(from_torch(view))
        assert back.dtype == view.dtype and back.shape == view.shape and back.tolist() == view.tolist()


def test_single_tensors_of_other_kinds(torch, place):
    dense = pruned((64, 32), "float16").T.copy()
    tensor = place(torch.tensor(dense))
    for given, options, cls in [
        (torch.nn.Parameter(tensor), {}, jax.Array),
        (tensor, {"compress": True}, SemiSparse),
        (tensor.to_sparse(), {}, CSR),
        (tensor.to_sparse_bsr((2, 2)), {}, BlockSparse),
        (cutlass(tensor.cpu()), {}, SemiSparse),
    ]:
        weight = from_torch(given, **options)
        assert isinstance(weight, cls) and np.array_equal(as_dense(weight), dense)
    assert from_torch(tensor, device=jax.devices("cpu")[1]).devices() == {jax.devices("cpu")[1]}
    with pytest.warns(UserWarning, match="cut from 64 to 32 bits"):
        from_torch(torch.tensor([2**40]))
    with pytest.raises(TypeError, match="not list"):
        from_torch([tensor])


def test_a_module_gives_the_weights_that_it_computes_with(torch, place):
    from torch.ao.pruning import WeightNormSparsifier
    from torch.nn.utils import parametrizations, prune

    model = place(torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(5))))
    sparsifier = WeightNormSparsifier(1.0, (1, 4), 2)
    sparsifier.prepare(model, [{"tensor_fqn": "0.weight"}])
    sparsifier.step()
    prune.l1_unstructured(model[1], "weight", 0.9)
    parametrizations.weight_norm(model[2])
    model[4].weight = model[3].weight
    weights = from_torch(torch.nn.ModuleDict({"module": model}))
    assert sorted(weights) == [f"{i}.{leaf}" for i in range(5) for leaf in ("bias", "weight")]
    for i, cls in enumerate([SemiSparse, Bitmap, jax.Array, jax.Array]):
        assert isinstance(weights[f"{i}.weight"], cls)
        np.testing.assert_array_equal(as_dense(weights[f"{i}.weight"]), model[i].weight.detach().cpu())
    assert weights["4.weight"] is weights["3.weight"]
    with pytest.raises(ValueError, match="mask is not in the checkpoint"):
        from_torch(model.state_dict())


@pytest.mark.parametrize(
    ("make", "layout"),
    [
        (lambda: semi((18, 6)), "strided"),
        (lambda: bitmap((18, 6)), "strided"),
        (lambda: csr((8, 6)), "sparse_csr"),
        (lambda: csc((8, 6)), "sparse_csc"),
        (lambda: block((8, 6)), "sparse_bsr"),
        (lambda: [m.mT for m in block((8, 6))], "sparse_bsr"),
        (lambda: block((9, 7)), "sparse_coo"),
        (lambda: csr((3, 8, 6)), "sparse_coo"),
        (lambda: (jaxsparse.stack([csr((8, 6))[0]] * 2), np.stack([csr((8, 6))[1]] * 2)), "sparse_csr"),
        (
            lambda: (CSR.from_coo([0, 0], [1, 1], [1.0, 2.0], (1, 2), sum_duplicates=False), [[0, 3]]),
            "sparse_coo",
        ),
        (lambda: (q := jaxsparse.quantize(csc((8, 6))[0], jnp.int8), q.to_dense()), "sparse_csc"),
    ],
)
def test_matrices_go_to_torch_and_back(make, layout, torch):
    w, dense = make()
    with torch.sparse.check_sparse_tensor_invariants():
        tree = to_torch({"w": [w], "step": 3})
        tensor = tree["w"][0].clone()
    assert tree["step"] == 3 and tensor.layout == getattr(torch, layout)
    for result in tensor.to_dense().cpu(), to_torch(w, dense=True).cpu(), as_dense(from_torch(tensor)):
        np.testing.assert_array_equal(wide(result), wide(dense))


def filled(style, name, weights, x, *arguments, **options):
    """A Flax layer that is filled with the weights, as a function; and the layer, in NNX."""
    if style == "nnx":
        model = to_flax(
            weights, nnx.eval_shape(lambda: getattr(nnx, name)(*arguments, **options, rngs=nnx.Rngs(0)))
        )
        return nnx.jit(lambda model: model(x))(model), model
    model = getattr(nn, name)(*arguments, **options)
    layers = (lambda path: model) if name == "ConvTranspose" else None
    variables = to_flax(weights, jax.eval_shape(model.init, jax.random.key(0), x), layers=layers)
    with jaxsparse.intercept():
        return jax.jit(model.apply)(variables, x), variables


@pytest.mark.parametrize("style", ["linen", "nnx"])
@pytest.mark.parametrize("pattern", [None, ("2:4",), ((8, 8), 0.6), ("unstructured", 0.8)], ids=str)
def test_attention_matches_torch(pattern, style, torch):
    theirs, x = torch.nn.MultiheadAttention(32, 4, batch_first=True), normal((2, 5, 32))
    for i, weight in enumerate(theirs.parameters()):
        dense = normal(tuple(weight.shape), seed=i) / 4
        weight.data = torch.tensor(
            as_dense(jaxsparse.prune(dense.T, *pattern).T) if pattern and dense.ndim == 2 else dense
        )
    arguments = ((4, 32), {"decode": False}) if style == "nnx" else ((4,), {})
    y, model = filled(style, "MultiHeadAttention", from_torch(theirs), x, *arguments[0], **arguments[1])
    assert_trees_close(y, theirs(*[torch.tensor(x)] * 3)[0].detach().numpy(), 1e-4)
    if pattern:
        kernel = model.out.matrix if style == "nnx" else model["params"]["out"]["kernel"]
        assert (kernel.shape, kernel.kernel_shape) == ((32, 32), (4, 8, 32))
    if style == "nnx":
        state = to_torch(model, dense=True)
        assert torch.equal(state["key.weight"].cpu(), theirs.in_proj_weight[32:64])
        assert torch.equal(state["key.bias"].cpu(), theirs.in_proj_bias[32:64])


@pytest.mark.parametrize("style", ["linen", "nnx"])
@pytest.mark.parametrize("window", [(4,), (4, 2), (2, 3, 2)])
@pytest.mark.parametrize("kind", ["plain", "grouped", "transposed", "transposed, flipped"])
def test_convolutions_match_torch(kind, window, style, torch):
    name, groups = "ConvTranspose" if "transposed" in kind else "Conv", 2 if kind == "grouped" else 1
    theirs, x = (
        getattr(torch.nn, f"{name}{len(window)}d")(4, 4, window, groups=groups),
        normal((2, *[5] * len(window), 4)),
    )
    options = (
        {"transpose_kernel": kind == "transposed"} if name != "Conv" else {"feature_group_count": groups}
    )
    features = (4, 4) if style == "nnx" else (4,)
    y, model = filled(style, name, from_torch(theirs), x, *features, window, padding="VALID", **options)
    assert_trees_close(y, theirs(torch.tensor(x).movedim(-1, 1)).movedim(1, -1).detach().numpy())
    if style == "nnx":
        assert torch.equal(to_torch(model)["weight"].cpu(), theirs.weight)


def test_a_linen_convolution_that_could_be_transposed_is_never_guessed(torch):
    theirs, x = torch.nn.ConvTranspose1d(4, 4, 3), normal((1, 5, 4))
    like = nn.ConvTranspose(4, (3,)).init(jax.random.key(0), x)["params"]
    plain = {name: np.asarray(weight) for name, weight in from_torch(theirs).items()}
    for layer, weights in (
        ("conv", from_torch(theirs)),
        ("0", plain),
        ("upconv", plain),
        ("trans_conv", plain),
        ("conv1", plain),
        ("ConvTranspose_0", plain),
    ):
        with pytest.raises(ValueError, match=r"Conv or to a ConvTranspose.*layers="):
            to_flax({f"{layer}.{name}": weight for name, weight in weights.items()}, {layer: like})
    with pytest.raises(TypeError, match="layers must give a Linen layer"):
        to_flax(plain, like, layers=lambda path: "conv")
    with pytest.raises(TypeError, match="layers must be a function"):
        to_flax(plain, like, layers={})


@pytest.mark.parametrize(("name", "layers"), [("Conv_0", None), ("conv1", lambda path: nn.Conv(1, 1))])
def test_a_linen_convolution_is_known_by_its_automatic_name_or_by_layers(name, layers, torch):
    theirs, ours, x = torch.nn.Conv1d(4, 4, 3), nn.Conv(4, (3,), padding="VALID"), normal((1, 5, 4))
    like = {name: ours.init(jax.random.key(0), x)["params"]}
    filled = to_flax(from_torch(theirs.state_dict(prefix=f"{name}.")), like, layers=layers)
    assert_trees_close(
        ours.apply({"params": filled[name]}, x), theirs(torch.tensor(x).mT).mT.detach().numpy()
    )


def test_errors_point_to_layers_and_to_from_torch(torch):
    like = nn.ConvTranspose(6, (3,)).init(jax.random.key(0), normal((1, 5, 4)))
    with pytest.raises(ValueError, match=r"only if that belongs to a ConvTranspose.*layers="):
        to_flax({"weight": normal((4, 6, 3)), "bias": normal((6,))}, like)
    for theirs in torch.nn.Linear(8, 8), torch.nn.Linear(8, 8).state_dict():
        with pytest.raises(TypeError, match="from_torch first"):
            jaxsparse.prune_model(theirs)


@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_a_linen_transposed_convolution_that_changes_width_is_known_by_its_shape(transpose_kernel, torch):
    theirs, x = torch.nn.ConvTranspose1d(4, 6, 3), normal((1, 5, 4))
    ours = nn.ConvTranspose(6, (3,), padding="VALID", transpose_kernel=transpose_kernel)
    y = ours.apply(to_flax(from_torch(theirs), ours.init(jax.random.key(0), x)), x)
    assert_trees_close(y, theirs(torch.tensor(x).mT).mT.detach().numpy())


def test_to_torch_keeps_every_leaf_of_a_layer(torch):
    leaves = {"kernel": normal((8, 4)), "scale": normal((4,)), "embedding": normal((3, 4))}
    model = nnx.Dict(fc=nnx.Dict({name: nnx.Param(jnp.asarray(leaf)) for name, leaf in leaves.items()}))
    state = to_torch(model)
    assert sorted(state) == ["fc.embedding", "fc.scale", "fc.weight"]
    assert_trees_close(to_flax(from_torch(state), model), model, 0)


def test_to_torch_gives_the_weights_that_a_layer_computes_with(torch):
    runtime, x = jaxsparse.nnx.RuntimeSparseLinear(16, 8, rngs=nnx.Rngs(0)), normal((2, 16))
    assert_trees_close(x @ to_torch(runtime, dense=True)["weight"].cpu().numpy().T, runtime(x))
    linen = jaxsparse.SparseDense(8, 0.5)
    variables = linen.init(jax.random.key(0), x)
    kernel = to_torch(variables, dense=True)["params"]["kernel"]
    assert_trees_close(x @ kernel.cpu().numpy(), linen.apply(variables, x))
    with pytest.raises(TypeError, match="whole, not its state"):
        to_torch(nnx.state(runtime.export(), nnx.Param))
