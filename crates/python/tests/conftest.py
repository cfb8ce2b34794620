import multiprocessing


def pytest_collection_finish(session):
    # A rank then starts in milliseconds.
    multiprocessing.set_forkserver_preload(
        ["numpy", "pytest", *{name for item in session.items for name in getattr(item.module, "PRELOAD", [])}]
    )
