from processes import PythonProcess

FINALIZER_SCRIPT = """
import signal
import time

from covey.core.signals import install_signal_handlers

class SignalingFinalizer:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

install_signal_handlers()
try:
    SignalingFinalizer()
    time.sleep(20)
except KeyboardInterrupt:
    print("interrupted")
"""


def test_interrupt_discarded_in_finalizer_is_raised_again():
    assert PythonProcess("-c", FINALIZER_SCRIPT).wait().stdout == "interrupted\n"
