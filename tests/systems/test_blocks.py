"""The contract of `Block`, on every architecture."""

import pytest
import torch
from safetensors.torch import load, save
from torch import nn
from torch.nn import functional as F

from ifsgen import IfsgenError, systems
from ifsgen.systems.residual_networks import EMBEDDING_SCALE
from tests.helpers.blocks import BLOCK_NAMES, DIM, make_block

parametrize_all_blocks = pytest.mark.parametrize("name", BLOCK_NAMES)
parametrize_blocks_with_mean_step = pytest.mark.parametrize(
    "name", [name for name in BLOCK_NAMES if "cascade" not in name and "stream" not in name]
)


def clip_norms(points, radius):
    if radius is None:
        return points
    return points.flatten(0, -2).renorm(2, 0, radius).view(points.shape)


def get_resnet_weights(block):
    """Return `A`, `b`, `B` and `e` of the block `αx + B relu(Ax + b) + e`."""
    scale = block.preactivation_scale
    up_weight = scale * block.up.weight
    down_weight = block.down.weight / scale
    if block.up.bias is None:
        return up_weight, torch.zeros(len(up_weight)), down_weight, torch.zeros(block.dim)
    return up_weight, scale * block.up.bias, down_weight, block.down.bias


def apply_reference_resnet(block, x):
    up_weight, up_bias, down_weight, down_bias = get_resnet_weights(block)
    activation = F.softplus if isinstance(block, systems.SoftplusResNet) else F.relu
    return block.skip * x + activation(x @ up_weight.T + up_bias) @ down_weight.T + down_bias


def apply_reference_transformer(block, x):
    width = block.embed.out_features
    attention = nn.MultiheadAttention(width, block.head_count, batch_first=True)
    attention.in_proj_weight.data = torch.cat([block.query.weight, block.key.weight, block.value.weight])
    attention.in_proj_bias.data = F.pad(block.query.bias, (0, 2 * width))
    attention.out_proj = block.output

    embeddings = block.embed(clip_norms(x.view(len(x), block.token_count, -1), block.radius))
    if block.position is not None:
        embeddings = embeddings + block.position
    attended, _ = attention(embeddings, embeddings, embeddings)
    hidden = block.skip * embeddings + attended
    if block.mlp is not None:
        hidden = hidden + block.mlp(embeddings + attended)
    return block.unembed(hidden).flatten(1)


def apply_reference_expert(experts, index, x):
    if isinstance(experts, systems.ModuleExperts):
        return experts.maps[index](x)
    frame_output = x @ experts.linear[index] + experts.offset[index]
    if experts.hidden_dim:
        frame_output = frame_output + F.relu(x @ experts.up[index] + experts.bias[index]) @ experts.down[index]
    return experts.center[index] + frame_output @ experts.frame[index]


def apply_reference_block(block, x):
    """Apply the ordinary network block with the weights of `block`, without calling the block's own methods."""
    if isinstance(block, systems.Deterministic):
        return apply_reference_block(block.block, x)
    if isinstance(block, systems.NoiseInjection):
        return block.autoregressive_coefficient * clip_norms(x, block.radius)
    if isinstance(block, systems.ResNet):
        return apply_reference_resnet(block, x)
    if isinstance(block, systems.Transformer):
        return apply_reference_transformer(block, x)

    x = clip_norms(x, block.radius)
    probabilities = block.gate(x).softmax(-1).expand(len(x), -1)
    return sum(
        probabilities[:, index, None] * apply_reference_expert(block.experts, index, x)
        for index in range(block.experts.count)
    )


def assert_mean_within_five_standard_errors(samples, expected_mean):
    standard_errors = samples.std(0) / len(samples) ** 0.5
    assert ((samples.mean(0) - expected_mean).abs() <= 5 * standard_errors + 1e-5).all()


@parametrize_all_blocks
def test_step_is_a_pure_function_of_state_and_noise(name, generator):
    block = make_block(name)
    x = torch.randn(50, block.dim)
    noise = block.noise(50, generator)
    original_x = x.clone()

    first = block.step(x, noise)
    second = block.step(x, noise)

    assert first.state.shape == x.shape
    assert torch.equal(first.state, second.state)
    assert torch.equal(x, original_x)
    assert first.log_prob.shape == (50,)
    assert (first.log_prob <= 0).all()


@parametrize_blocks_with_mean_step
@torch.no_grad()
def test_sampled_steps_average_to_the_mean_step(name, generator):
    block = make_block(name)
    for x in 1.5 * torch.randn(3, 1, block.dim):
        states = block(x.expand(20_000, -1), generator).state.double()
        assert_mean_within_five_standard_errors(states, block.mean_step(x)[0])


@parametrize_blocks_with_mean_step
def test_mean_step_equals_the_ordinary_network_block(name):
    block = make_block(name)
    x = 1.5 * torch.randn(64, block.dim)
    torch.testing.assert_close(block.mean_step(x), apply_reference_block(block, x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [name for name in BLOCK_NAMES if name != "mixing"])
def test_every_parameter_receives_a_gradient(name, generator):
    block = make_block(name)
    step = block(torch.randn(256, block.dim), generator)
    cost = step.state.square().sum(1)

    (cost + cost.detach() * step.log_prob).mean().backward()

    names_without_gradient = [
        parameter_name
        for parameter_name, parameter in block.named_parameters()
        if parameter.grad is None or parameter.grad.abs().max() < 1e-6
    ]
    assert names_without_gradient == []


@parametrize_all_blocks
def test_state_dict_round_trip_preserves_steps_and_certificate(name, generator):
    block = make_block(name)
    loaded_block = make_block(name)
    if block.get_uncertifiable_reason(0.7) is None:
        block.project(0.7)

    loaded_block.load_state_dict(load(save(block.state_dict())))

    x = torch.randn(50, block.dim)
    noise = block.noise(50, generator)
    assert torch.equal(block.step(x, noise).state, loaded_block.step(x, noise).state)
    assert block.certificate() == loaded_block.certificate()


@pytest.mark.parametrize("name", ["resnet", "resnet_no_bias", "resnet_damped"])
def test_each_activation_pattern_of_a_resnet_is_an_affine_branch(name):
    block = make_block(name)
    x = torch.randn(100, DIM)
    step = block.step(x, None)

    # The branch of the pattern ξ has the matrix αI + B diag(ξ) A and the offset B diag(ξ) b + e.
    up_weight, up_bias, down_weight, down_bias = get_resnet_weights(block)
    active_down_weights = down_weight * step.branch[:, None, :]
    matrices = block.skip * torch.eye(DIM) + active_down_weights @ up_weight
    offsets = active_down_weights @ up_bias + down_bias

    torch.testing.assert_close((matrices @ x[:, :, None])[..., 0] + offsets, step.state)
    assert (offsets == 0).all() == (name == "resnet_no_bias")


@pytest.mark.parametrize(("dim", "hidden_dim", "point_count"), [(2, 0, 300), (6, 0, 1), (6, 4, 7), (6, 4, 5000)])
def test_each_point_is_mapped_by_its_sampled_expert(dim, hidden_dim, point_count):
    experts = systems.MlpExperts(dim, 9, hidden_dim)
    x = torch.randn(point_count, dim)
    branch = torch.multinomial(torch.tensor([0.0, 50, 1, 1, 0, 5, 1, 1, 0]), point_count, replacement=True)

    expected = experts.apply_each(x.expand(9, -1, -1))[branch, torch.arange(point_count)]
    torch.testing.assert_close(experts(x, branch), expected)


@torch.no_grad()
def test_chunked_evaluation_maps_each_point_by_its_sampled_expert():
    experts = systems.MlpExperts(128, 20, 32)
    x = torch.randn(500, 128)
    branch = torch.randint(20, (500,))

    expected = experts.apply_each(x.expand(20, -1, -1))[branch, torch.arange(500)]
    torch.testing.assert_close(experts(x, branch), expected)


def test_module_experts_evaluate_each_point_once(generator):
    modules = [nn.Linear(2, 2) for _ in range(4)]
    input_counts = []
    for module in modules:
        module.register_forward_hook(lambda module, inputs, output: input_counts.append(len(inputs[0])))

    systems.MixtureOfExperts(2, systems.ModuleExperts(modules))(torch.randn(100, 2), generator)

    assert sum(input_counts) == 100


@pytest.mark.parametrize(
    ("sample_branches", "is_training", "expected_output_count"), [(False, False, 1), (True, True, 1), (True, False, 3)]
)
def test_deterministic_block_samples_branches_only_on_request_in_evaluation_mode(
    sample_branches, is_training, expected_output_count, generator
):
    block = systems.Deterministic(make_block("moe"), sample_branches).train(is_training)
    outputs = block(torch.zeros(100, DIM), generator).state
    assert len(outputs.round(decimals=4).unique(dim=0)) == expected_output_count


def test_mean_step_of_a_cascade_raises_an_error():
    with pytest.raises(IfsgenError, match="no mean step"):
        make_block("cascade").mean_step(torch.zeros(1, DIM))


@pytest.mark.parametrize("name", ["resnet_stream", "softplus_stream", "transformer_stream"])
@torch.no_grad()
def test_one_layer_of_a_deep_network_averages_to_the_ordinary_layer(name, generator):
    block = make_block(name)
    x = torch.randn(1, DIM)
    del block.layers[1:]
    block.log_probs.copy_(torch.arange(block.component_count) * -1e3)  # Only the first component is sampled.
    hidden = block.embed(x) + EMBEDDING_SCALE * block.component_embeddings[: block.embed.out_features]

    layer = block.layers[0]
    if name == "transformer_stream":
        hidden = hidden.view(1, block.token_count, -1)
        projections = layer.query_key_value(hidden).unflatten(2, (3, block.head_count, -1))
        queries, keys, values = projections.permute(2, 0, 3, 1, 4)
        bias = layer.diagonal_bias[:, None, None] * torch.eye(block.token_count)
        mean_values = F.scaled_dot_product_attention(queries, keys, values, bias)
        hidden = hidden + layer.output(mean_values.transpose(1, 2).flatten(2))
        # The MLP receives the sampled values, so only the attention has the ordinary mean.
        layer.mlp.down.weight.zero_()
    elif name == "softplus_stream":
        block.threshold_scale = 0.5
        hidden = hidden + layer.down(F.softplus(layer.up(hidden), beta=1 / block.threshold_scale))
    else:
        hidden = hidden + layer.down(F.relu(layer.up(hidden)))
    expected = block.unembed(hidden.flatten(1)) + x @ block.skip

    states = block(x.expand(40_000, -1), generator).state.double()

    assert (states.std(0).min() > 1e-4) == (name != "resnet_stream")
    assert_mean_within_five_standard_errors(states, expected[0])


@pytest.mark.parametrize("name", ["moe", "gated_moe", "cascade", "resnet_stream", "transformer_stream"])
@torch.no_grad()
def test_transform_output_applies_an_affine_map_to_every_output(name, generator):
    block = make_block(name)
    x = torch.randn(50, DIM)
    matrix = torch.randn(DIM, DIM)
    shift = torch.randn(DIM)
    noise = block.noise(50, generator)
    expected = block.step(x, noise).state @ matrix + shift

    assert block.transform_output(matrix, shift)

    torch.testing.assert_close(block.step(x, noise).state, expected, atol=1e-4, rtol=1e-4)


def test_cascade_has_the_components_of_its_last_layer(generator):
    cascade = make_block("cascade")
    mixture = systems.get_last_layer(cascade)
    step = cascade(torch.randn(50, DIM), generator)

    assert systems.count_components(cascade) == 3
    assert systems.get_component_logits(cascade) is mixture.gate.bias
    assert torch.equal(cascade.get_component_indices(step.branch), step.branch[-1])


def test_cascade_that_does_not_end_in_a_mixture_has_one_component():
    cascade = systems.Cascade([make_block("moe"), make_block("resnet")])

    assert systems.count_components(cascade) == 1
    assert systems.get_component_logits(cascade) is None
    assert not cascade.transform_output(torch.eye(DIM), torch.ones(DIM))
