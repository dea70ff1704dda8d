import os
import traceback


def in_child(work):
    """Starts `work`, and gives the function that waits for its exit status."""
    if not (child := os.fork()):
        try:
            work()
            os._exit(0)
        except SystemExit as leaving:
            os._exit(leaving.code or 0)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)
    return lambda: os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
