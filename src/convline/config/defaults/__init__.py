"""Registers the packaged defaults with Hydra, at a lower priority than a project's `conf/`.

`conf/config.yaml` has this package in its search path, so Hydra imports it, also inside
`dvc exp run`. That lets `-S` set a key that is newer than the project.
"""

from hydra.core.config_store import ConfigStore

from convline.config.params import GROUPS, get_common_defaults, load_template_options


def _register_defaults() -> None:
    config_store = ConfigStore.instance()
    # Optional, because a project may select an option that convline does not ship.
    selections = [{f"optional /convline/{group}@{group}": f"${{{group}}}"} for group in GROUPS]
    node = {"defaults": ["_self_", *selections], **get_common_defaults()}
    config_store.store("defaults", node, group="convline", package="_global_")
    for group in GROUPS:
        for name, option in load_template_options(group).items():
            config_store.store(name, option, group=f"convline/{group}")


_register_defaults()
