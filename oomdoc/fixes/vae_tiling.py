"""Have a diffusers autoencoder work on one picture at a time, and then on one tile at a time."""

import contextlib
from collections.abc import Iterator, Sequence

from oomdoc.editing.rewrites import NoSafeRewrite, Rewrite
from oomdoc.fixes.fix import Edit, Fix, Saves, ScriptContext


class VaeTiling(Fix):
    title = "VAE tiling"
    intrusiveness = 18
    saves = Saves.ACTIVATIONS

    def script_variants(self, script: ScriptContext) -> Sequence[Edit]:
        if not script.sites.autoencoders:
            return ()
        slicing = Edit("vae_slicing", "VAE slicing", "a little slower", same_results=True)
        tiling = Edit("vae_tiling", "VAE tiling", "faint seams between the tiles")
        variants = [
            slicing.by_rewrites(_calling(script, "enable_slicing")),
            tiling.by_rewrites(_calling(script, "enable_tiling")),
            tiling.by_rewrites(_calling(script, "enable_slicing", "enable_tiling")),
        ]
        if not variants[0].rewrites:
            raise NoSafeRewrite("no line of the script gives its autoencoder or pipeline a name as it is made")
        return variants


def _calling(script: ScriptContext, *methods: str) -> Iterator[Rewrite]:
    """Call the methods on each pipeline's autoencoder, and on each that the script makes by itself."""
    pipelines = [pipeline for pipeline in script.sites.pipelines if "vae" in pipeline.abilities]
    stacks = {pipeline.stack for pipeline in pipelines}
    for made in [*pipelines, *(one for one in script.sites.autoencoders if one.stack not in stacks)]:
        with contextlib.suppress(NoSafeRewrite):
            naming = script.code.naming(made, "pipeline" if made in pipelines else "vae")
            name = f"{naming.name}.vae" if made in pipelines else naming.name
            yield from naming.then("\n".join(f"{name}.{method}()" for method in methods))
