import jax
import numpy as np

from covey.core.array_pool import ArrayPool

SHAPE = (600, 1000)
DTYPE = np.dtype(np.float32)


def test_array_pool_reuses_memory_only_after_the_last_view_is_gone():
    pool = ArrayPool()
    array = pool.allocate_array(SHAPE, DTYPE)
    address = array.ctypes.data
    view = array.T[::2].view(np.int32)
    del array

    second_array = pool.allocate_array(SHAPE, DTYPE)
    assert second_array.ctypes.data != address
    del view
    assert pool.allocate_array((599, 1000), DTYPE).ctypes.data == address


def test_array_pool_does_not_overwrite_a_jax_array_that_aliases_its_memory():
    pool = ArrayPool()
    array = pool.allocate_array(SHAPE, DTYPE)
    array[...] = 1
    device_array = jax.device_put(array, jax.devices("cpu")[0]).block_until_ready()
    assert device_array.unsafe_buffer_pointer() == array.ctypes.data
    del array

    pool.allocate_array(SHAPE, DTYPE)[...] = 2

    assert (np.asarray(device_array) == 1).all()
