"""Tell good bearings from bad by their vibration."""


def _install_lazy_imports() -> None:
    # Deferred, because the command line cannot catch Ctrl-C until this module has been imported.
    import lazy_loader

    # The names are in __init__.pyi. Each is imported on first use, so that a rig PC pays only for what it calls.
    globals().update(
        zip(("__getattr__", "__dir__", "__all__"), lazy_loader.attach_stub(__name__, __file__), strict=True)
    )


def __getattr__(name: str) -> object:
    _install_lazy_imports()
    return globals()[name] if name in globals() else __getattr__(name)


def __dir__() -> list[str]:
    _install_lazy_imports()
    return __dir__()
