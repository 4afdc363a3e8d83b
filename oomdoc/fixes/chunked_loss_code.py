"""The chunked loss itself. Its source is also the code to paste, so it stands alone, bare and in 76 columns."""
# mypy: ignore-errors
# fmt: off


def chunked_forward(model, forward, *args, labels=None, **kwargs):
    """Compute the loss 512 tokens at a time, and return no logits."""
    from torch.nn.functional import cross_entropy, pad
    from torch.utils.checkpoint import checkpoint
    if labels is None or not model.training:
        return forward(*args, labels=labels, **kwargs)
    head, kept, made = model.get_output_embeddings(), [], []
    config = model.config.get_text_config()
    cap = getattr(config, "final_logit_softcapping", None)

    def keep(_, inputs):
        kept.extend(inputs[0].flatten(0, 1).split(512))
        return inputs[0][:, -1:]

    def loss_of(hidden, labels):
        logits = cap * (head(hidden) / cap).tanh() if cap else head(hidden)
        return cross_entropy(logits.float(), labels, reduction="sum")

    with (head.register_forward_pre_hook(keep),
          head.register_forward_hook(lambda *call: made.append(call[2]))):
        output = dict(result := forward(*args, **kwargs))
    if output.pop("logits") is not made[-1] and not cap:
        raise NotImplementedError("the model scales its logits")
    labels = pad(labels[:, 1:], (0, 1), value=-100).flatten()
    pairs = zip(kept, labels.split(512), strict=True)
    loss = sum(checkpoint(loss_of, *pair, use_reentrant=False)
               for pair in pairs)
    loss /= kwargs.get("num_items_in_batch") or (labels >= 0).sum()
    if output.get("aux_loss") is not None:
        loss += config.router_aux_loss_coef * output["aux_loss"]
    return type(result)(loss=loss, **output)


def chunk_loss(model):
    from functools import partial, update_wrapper
    chunked = partial(chunked_forward, model, model.forward)
    model.forward = update_wrapper(chunked, model.forward)
