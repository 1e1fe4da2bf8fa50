import mmap
from concurrent.futures import ThreadPoolExecutor

with open("pool", "w+b") as file, ThreadPoolExecutor() as workers:
    file.truncate(4096)
    pool = mmap.mmap(file.fileno(), 0)
    pool[64:68] = b"%d" % sum(workers.map(len, map(str, range(1000))))
    pool.flush()
    print(pool[64:68])
