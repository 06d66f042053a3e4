"""Small models that pass state from one call to the next."""

import numpy as np

from tests.graph.models import Net, reference

VOCABULARY, HEADS, HEAD = 30, 2, 8


def renamed(model, **names):
    """The model with readable names for some inputs and outputs, given as `new=old`."""
    new = {old: name for name, old in names.items()}
    for info in (*model.graph.input, *model.graph.output):
        info.name = new.get(info.name, info.name)
    for node in model.graph.node:
        for operands in (node.input, node.output):
            operands[:] = [new.get(name, name) for name in operands]
    return model


def decoder(cached=True):
    """One layer of attention. Without `cached` it starts a cache, and takes none."""
    net, width = Net(), HEADS * HEAD
    ids = net.input(np.zeros((1, 1), "int64"), ["batch", "tokens"])
    x = net.Gather(net.random(VOCABULARY, width), ids)

    def heads():
        split = net.Reshape(net.MatMul(x, net.random(width, width)), [0, 0, HEADS, HEAD])
        return net.Transpose(split, perm=[0, 2, 1, 3])

    queries, keys, values, unembedding = heads(), heads(), heads(), net.random(width, VOCABULARY)
    names = {"ids": ids}
    if cached:
        dims = ["batch", HEADS, "past", HEAD]
        names |= {name: net.input((1, HEADS, 0, HEAD), dims) for name in ("keys", "values")}
        keys = net.Concat(names["keys"], keys, axis=2)
        values = net.Concat(names["values"], values, axis=-2)
    shares = net.Softmax(net.MatMul(queries, net.Transpose(keys, perm=[0, 1, 3, 2])))
    mixed = net.Reshape(net.Transpose(net.MatMul(shares, values), perm=[0, 2, 1, 3]), [0, 0, width])
    logits = net.MatMul(mixed, unembedding)
    model = net.model(keys, logits, values)
    return renamed(model, **names, logits=logits, new_keys=keys, new_values=values)


CACHE = {"keys": "new_keys", "values": "new_values"}


def decoded(prompts):
    """ONNX Runtime's logits for each of `prompts` in turn, and the cache after the last."""
    model, logits = decoder(), []
    cache = dict.fromkeys(CACHE, np.zeros((len(prompts[0]), HEADS, 0, HEAD), "float32"))
    for ids in prompts:
        keys, latest, values = reference(model, {"ids": ids, **cache})
        cache = {"keys": keys, "values": values}
        logits.append(latest)
    return logits, cache


def prompts(*lengths, batch=2):
    rng = np.random.default_rng(0)
    return [rng.integers(0, VOCABULARY, (batch, length)) for length in lengths]


def accumulator(dims=(3,)):
    """total = flip(total) + x; y = table[index]. The lookup can fail after the sum is stored."""
    net = Net()
    x, total = (net.input(np.zeros(3, "float32"), list(dims)) for _ in range(2))
    index = net.input(np.zeros(1, "int64"))
    summed = net.Add(net.Slice(total, [-1], [-(2**62)], [0], [-1]), x)
    y = net.Gather(summed, index)
    return renamed(net.model(y, summed), x=x, total=total, index=index, y=y, summed=summed)


TOTAL = {"total": "summed"}
