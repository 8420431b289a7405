"""`rpd list`: the names that the other commands accept."""

from collections.abc import Mapping

from rpd_plugin.cli import options
lazy from rpd_plugin import registry
lazy from rpd_plugin.protocols.config import DEFAULT_BACKBONE, list_bundled_protocols
lazy from rpd_plugin.utils.yaml_io import read_yaml


def list_components(plugins: options.Plugins = None) -> None:
    """List the detectors, attacks, datasets, protocols and backbones."""
    for plugin_file in plugins or ():
        registry.load_plugin(plugin_file)
    sections = {
        f"{kind}s": {entry.name: entry.summary for entry in registry.list_entries(kind)}
        for kind in ("detector", "attack", "dataset")
    }
    sections["protocols"] = {
        name: read_yaml(file)["description"] for name, file in list_bundled_protocols().items()
    }
    sections["backbones"] = {
        DEFAULT_BACKBONE: "The default.",
        "ViT-B-16:openai": "Four times the compute of the default.",
        "RN50:openai": "Convolutional.",
        "ARCH:PRETRAINED": "Any image-text model in open_clip.list_pretrained().",
        "ARCH:FILE": "A full checkpoint, or a vision tower fine-tuned from OpenAI's.",
        "hf-hub:ORG/REPO": "An open_clip model on the Hugging Face Hub.",
    }
    print("\n\n".join(_format_section(title, summaries) for title, summaries in sections.items()))


def _format_section(title: str, summaries: Mapping[str, str]) -> str:
    """Return `title` followed by one aligned line for each name and its summary."""
    name_width = max(map(len, summaries))
    lines = [f"  {name:{name_width}}  {summary}".rstrip() for name, summary in summaries.items()]
    return "\n".join([title, *lines])
