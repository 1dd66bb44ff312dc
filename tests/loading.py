from torch_marlin._cuda import driver, experts, products, repeats


def forget_kernels():
    """Makes the next layer load its kernels, as in a new process."""
    driver._loaded.clear()
    repeats._kept.repeats.clear()
    for cached in (driver.kernel, experts._plan, products._loaded_projection):
        cached.cache_clear()
