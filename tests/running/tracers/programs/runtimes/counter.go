package main

import "syscall"

func main() {
	file, _ := syscall.Open("pool", syscall.O_RDWR|syscall.O_CREAT, 0o600)
	syscall.Ftruncate(file, 4096)
	pool, _ := syscall.Mmap(file, 0, 4096, 3, syscall.MAP_SHARED)
	sizes := make(chan int)
	for worker := 0; worker < 4; worker++ {
		go func() { // enough garbage for the collector to preempt it by signals
			blocks := map[int][]byte{}
			for i := 0; i < 100000; i++ {
				blocks[i%50] = make([]byte, 100+i%100)
			}
			sizes <- len(blocks)
		}()
	}
	for worker := 0; worker < 4; worker++ {
		pool[worker] = byte(<-sizes)
		syscall.Fsync(file)
	}
	syscall.Write(1, pool[:4])
}
