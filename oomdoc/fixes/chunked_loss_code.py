"""The chunked loss itself. Its source is also the code to paste, so it stands alone, bare and in 76 columns."""
# mypy: ignore-errors
# fmt: off


def chunk_loss(model, tokens_at_once=512):
    from functools import wraps

    from torch.nn.functional import cross_entropy, pad
    from torch.utils.checkpoint import checkpoint
    forward, head = model.forward, model.get_output_embeddings()
    config = model.config.get_text_config()
    cap = getattr(config, "final_logit_softcapping", None)

    def loss_of(hidden, labels):
        logits = cap * (head(hidden) / cap).tanh() if cap else head(hidden)
        return cross_entropy(logits.float(), labels, reduction="sum")

    @wraps(forward)
    def chunked(*args, labels=None, **kwargs):
        if labels is None or not model.training:
            return forward(*args, labels=labels, **kwargs)
        kept = []
        def keep(_, inputs):
            kept.extend(inputs[0].flatten(0, 1).split(tokens_at_once))
            return inputs[0][:, -1:]
        with head.register_forward_pre_hook(keep):
            output = forward(*args, **kwargs)
        labels = pad(labels[:, 1:], (0, 1), value=-100).flatten()
        pairs = zip(kept, labels.split(tokens_at_once), strict=True)
        loss = sum(checkpoint(loss_of, *pair, use_reentrant=False)
                   for pair in pairs)
        loss /= kwargs.get("num_items_in_batch") or (labels >= 0).sum()
        if output.get("aux_loss") is not None:
            loss += config.router_aux_loss_coef * output.aux_loss
        return type(output)(loss=loss, **output)

    model.forward = chunked
