"""Models of transformers and other PyTorch modules train in a graph as they do in PyTorch."""

import pytest
import torch

import distrt as flow
from distrt.nn.graph import GraphModule
from tests.cuda.conftest import cuda  # noqa: F401
from tests.layouts import WORLD
from tests.torch_bridge.pairs import Net, assert_close, batch, converted, split

# transformers is renaming its caches and its recomputation.
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


class Step(flow.nn.Graph):
    """Trains with SGD, and returns all that the model returns."""

    def __init__(self, model, micro_batches=1):
        super().__init__()
        self.model, self.builds = model, 0
        self.add_optimizer(flow.optim.SGD(model.parameters(), lr=0.1))
        self.config.set_gradient_accumulation_steps(micro_batches)

    def build(self, arguments):
        self.builds += 1
        out = self.model(**arguments)
        out.loss.backward()
        return out


class Call(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def build(self, *args, **kwargs):
        return self.model(*args, **kwargs)


def texts(*lengths):
    ids = torch.randint(3, 50, (len(lengths), 6), generator=torch.manual_seed(sum(lengths)))
    mask = torch.arange(6) < torch.tensor(lengths)[:, None]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


#: The first has no padding, so a model that reads its mask would record no mask at all.
BATCHES = [texts(6, 6, 6, 6, 6), texts(6, 5, 6, 2, 2), texts(2, 3, 4, 6, 6)]


def all_split(arguments):
    return {name: split(each) for name, each in arguments.items()}


def assert_trains_alike(graph, reference, batches=BATCHES, given=all_split):
    """Returns the last outputs of the graph and of PyTorch."""
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    for arguments in batches:
        found, expected = graph(given(arguments)), reference(**arguments)
        optimizer.zero_grad()
        expected.loss.backward()
        optimizer.step()
        assert type(found) is type(expected) and list(found) == list(expected)
        assert_close(found.logits, expected.logits, 1e-3)
    for name, value in graph.model.state_dict().items():
        assert_close(value, reference.state_dict()[name], 1e-3, name)
    return found, expected


def shrunk(kind, dropout=0.0, **options):
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    classes, more = {
        "bert": (hf.AutoModelForMaskedLM, {"intermediate_size": 8}),
        "gpt2": (hf.AutoModelForCausalLM, {"bos_token_id": 1, "eos_token_id": 1}),
        "opt": (hf.AutoModelForCausalLM, {"ffn_dim": 8, "word_embed_proj_dim": 8}),
        "t5": (
            hf.AutoModelForSeq2SeqLM,
            {"d_ff": 8, "d_kv": 4, "num_decoder_layers": 1, "decoder_start_token_id": 0},
        ),
    }[kind]
    config = hf.AutoConfig.for_model(kind, **sizes, **more, **options)
    config.update({k: dropout for k, v in vars(config).items() if "drop" in k and v == 0.1})
    return classes.from_config(config)


@pytest.mark.mpi
@pytest.mark.parametrize("kind", ["bert", "gpt2", "t5", "opt"])
def test_replays_follow_the_masks_and_the_labels(kind):
    graph = Step(converted(reference := shrunk(kind)))
    assert_trains_alike(graph, reference)
    assert graph.builds == 1


@pytest.mark.mpi
def test_each_call_returns_a_cache_of_its_own(llama):
    graph = Step(converted(llama))
    graph.config.enable_zero(stage=3)
    found, expected = assert_trains_alike(graph, llama)
    graph(all_split(BATCHES[0]))
    assert graph.builds == 1
    ours, theirs = (out.past_key_values.layers[1].keys for out in (found, expected))
    assert_close(flow.from_torch(ours), theirs, 1e-3)
    token = torch.ones(5, 1, dtype=torch.long)
    graph.model(token, past_key_values=found.past_key_values)
    assert found.past_key_values.get_seq_length() == 7
    with pytest.raises(TypeError, match="cannot take or return a DynamicCache"):
        graph({"input_ids": token, "past_key_values": found.past_key_values})


@pytest.mark.mpi
def test_an_output_with_one_field(llama):
    llama.config.use_cache = False
    graph, ids = Call(converted(llama)), BATCHES[1]["input_ids"]
    found = graph(given := split(ids))
    assert list(found) == ["logits"] and found[0] is found.logits
    assert_close(found.logits, llama(ids).logits, 1e-4)
    graph.model.config.output_hidden_states = True
    assert list(graph(given)) == ["logits", "hidden_states"]


@pytest.mark.mpi
def test_accumulation_over_a_batch_encoding_with_unequal_padding(llama):
    from transformers import BatchEncoding

    graph = Step(converted(llama), micro_batches=2)
    found, _ = assert_trains_alike(graph, llama, given=BatchEncoding)
    assert found.loss.shape == (2,)


@pytest.mark.mpi
@pytest.mark.parametrize("by_the_model", [True, False])
def test_recomputation(llama, by_the_model):
    graph, calls = Step(converted(llama)), []
    graph.model.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    graph(all_split(BATCHES[0]))
    llama.load_state_dict(flow.to_torch(graph.model).state_dict())
    if by_the_model:
        graph.model.gradient_checkpointing_enable()
        llama.gradient_checkpointing_enable()
    else:
        graph.model.model.layers.to(GraphModule).activation_checkpointing = True
    assert_trains_alike(graph, llama)
    assert len(calls) == 1 + 2


@pytest.mark.mpi
def test_children_are_stages(llama):
    graph = Step(model := flow.from_torch(flow.to_torch(converted(llama))), micro_batches=2)
    body, (first, last) = model.model, (flow.placement("cpu", [r]) for r in (0, WORLD - 1))
    flow.distribute(body.layers[1], last)
    for module in (body.embed_tokens, body.rotary_emb, body.layers[0], body.norm):
        flow.distribute(module, first)
    for number, module in enumerate([*body.layers, body.norm]):
        module.to(GraphModule).set_stage(number)
    assert_trains_alike(graph, llama, given=dict)


@pytest.mark.mpi
def test_dropout_draws_what_eager_mode_draws():
    model, arguments = converted(shrunk("bert", dropout=0.3)), all_split(BATCHES[1])
    losses = []
    for call in (model, Call(model)):
        flow.manual_seed(0)
        losses.append([call(**arguments).loss.item() for _ in range(3)])
    assert losses[1] == pytest.approx(losses[0]) and len(set(losses[1])) == 3


def test_layer_drop_is_refused_if_it_may_drop():
    with pytest.raises(RuntimeError, match=r"cannot record, at .*modeling_opt.py"):
        Step(converted(shrunk("opt", layerdrop=0.5)))(BATCHES[0])
    assert not torch.compiler.is_compiling()


@pytest.mark.mpi
def test_a_conv_net_keeps_its_running_statistics():
    import transformers as hf

    torch.manual_seed(0)
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    reference, labels = hf.ResNetForImageClassification(config), torch.arange(5) % 2
    batches = [{"pixel_values": batch(5, 3, 9, 9) + shift, "labels": labels} for shift in range(3)]
    graph = Step(converted(reference))
    assert_trains_alike(graph, reference, batches)
    assert graph.builds == 1


@pytest.mark.mpi
def test_on_a_gpu(llama, cuda):  # noqa: F811
    gpus = flow.placement.all("cuda")

    def on_gpus(arguments):
        return {name: split(each, gpus) for name, each in arguments.items()}

    llama.model.norm.scale = torch.full((32,), 0.5)
    llama.model.norm.register_forward_hook(lambda self, _, output: output * self.scale)
    model, dtypes = converted(llama, gpus), []
    assert_close(model(**on_gpus(BATCHES[1])).loss, llama(**BATCHES[1]).loss)
    graph = Step(model)
    assert_trains_alike(graph, llama, BATCHES * 2, on_gpus)
    for each in (model, llama):
        each.model.norm.scale.fill_(2)
    assert_trains_alike(graph, llama, BATCHES[:1], on_gpus)

    def products(self, x):
        with torch.autocast(x.device.type, enabled=False):
            dtypes.append(self.linear(x).dtype)
        dtypes.append(self.linear(x).dtype)

    with flow.autocast("cuda", flow.bfloat16):
        for call in (model, Call(model)):
            found = call(**on_gpus(BATCHES[1]))
            assert found.logits.dtype is flow.bfloat16 and found.logits.placement == gpus
            assert_close(found.loss, llama(**BATCHES[1]).loss, 2e-2)
        converted(Net(products), gpus)(batch())
    assert dtypes == [torch.float32, torch.bfloat16]
