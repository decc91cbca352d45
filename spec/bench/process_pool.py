"""Python's ProcessPoolExecutor with two workers. Prints the seconds for one task."""
import sys
import time
from concurrent.futures import ProcessPoolExecutor


def increment(x):
    return x + 1


if __name__ == "__main__":
    case, count = sys.argv[1], int(sys.argv[2])
    with ProcessPoolExecutor(2) as pool:
        pool.submit(increment, 0).result()
        began = time.perf_counter()
        futures = (pool.submit(increment, i) for i in range(count))
        total = sum(f.result() for f in (list(futures) if case == "tiny" else futures))
        print((time.perf_counter() - began) / count)
    assert total == count * (count + 1) // 2
