/* Threads, semaphores, memory and the clock, on POSIX and on Windows. */

/* A worker runs the pool's loop, which never returns. It leaves from `semaphore_wait`, once `is_ending` is set. */
struct worker;
static void semaphore_wait(struct worker *worker);
static void semaphore_post(struct worker *worker);

#define STACK_BYTES (8 << 20)

#ifdef _WIN32

#include <malloc.h>
#include <windows.h>

struct worker {
    routine *serve;
    word state;
    atomic_int is_ending;
    int is_started;
    HANDLE semaphore, thread;
};

static int semaphore_open(struct worker *worker) { return !!(worker->semaphore = CreateSemaphoreW(0, 0, 2, 0)); }
static void semaphore_close(struct worker *worker) { CloseHandle(worker->semaphore); }
static void semaphore_post(struct worker *worker) { ReleaseSemaphore(worker->semaphore, 1, 0); }

static void semaphore_wait(struct worker *worker) {
    WaitForSingleObject(worker->semaphore, INFINITE);
    if (worker->is_ending) ExitThread(0);
}

static DWORD WINAPI thread_main(void *argument) {
    struct worker *worker = argument;
    return (DWORD)worker->serve(worker->state, 0);
}

static int thread_start(struct worker *worker) {
    worker->thread = CreateThread(0, STACK_BYTES, thread_main, worker, STACK_SIZE_PARAM_IS_A_RESERVATION, 0);
    return worker->thread != 0;
}

static void thread_join(struct worker *worker) {
    WaitForSingleObject(worker->thread, INFINITE);
    CloseHandle(worker->thread);
}

static void thread_yield(void) { SwitchToThread(); }
static word core_count(void) { return GetActiveProcessorCount(ALL_PROCESSOR_GROUPS); }
static void *block_allocate(word size) { return _aligned_malloc(size, BLOCK_ALIGNMENT); }
static void block_free(void *block) { _aligned_free(block); }

static word physical_memory(void) {
    MEMORYSTATUSEX status = {sizeof status};
    return GlobalMemoryStatusEx(&status) ? (word)status.ullTotalPhys : NEVER;
}

static word nanoseconds(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return ticks.QuadPart / rate.QuadPart * 1000000000 + ticks.QuadPart % rate.QuadPart * 1000000000 / rate.QuadPart;
}

#else

#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

struct worker {
    routine *serve;
    word state;
    atomic_int is_ending;
    int is_started, posts;
    pthread_mutex_t mutex;
    pthread_cond_t posted;
    pthread_t thread;
    jmp_buf exit; /* pthread_exit would load an unwinder, and generated code has no tables for one */
};

static int semaphore_open(struct worker *worker) {
    if (pthread_mutex_init(&worker->mutex, 0)) return 0;
    if (!pthread_cond_init(&worker->posted, 0)) return 1;
    pthread_mutex_destroy(&worker->mutex);
    return 0;
}

static void semaphore_close(struct worker *worker) {
    pthread_cond_destroy(&worker->posted);
    pthread_mutex_destroy(&worker->mutex);
}

static void semaphore_post(struct worker *worker) {
    pthread_mutex_lock(&worker->mutex);
    worker->posts++;
    pthread_mutex_unlock(&worker->mutex);
    pthread_cond_signal(&worker->posted);
}

static void semaphore_wait(struct worker *worker) {
    pthread_mutex_lock(&worker->mutex);
    while (!worker->posts) pthread_cond_wait(&worker->posted, &worker->mutex);
    worker->posts--;
    pthread_mutex_unlock(&worker->mutex);
    if (worker->is_ending) _longjmp(worker->exit, 1);
}

static void *thread_main(void *argument) {
    struct worker *worker = argument;
    if (!_setjmp(worker->exit)) worker->serve(worker->state, 0);
    return 0;
}

/* Workers block signals, so that the program's handlers run on the program's own threads. */
static int thread_start(struct worker *worker) {
    pthread_attr_t attributes;
    sigset_t all, before;
    if (pthread_attr_init(&attributes)) return 0;
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failed = pthread_create(&worker->thread, &attributes, thread_main, worker);
    pthread_sigmask(SIG_SETMASK, &before, 0);
    pthread_attr_destroy(&attributes);
    return !failed;
}

static void thread_join(struct worker *worker) { pthread_join(worker->thread, 0); }
static void thread_yield(void) { sched_yield(); }
static void block_free(void *block) { free(block); }
static word physical_memory(void) { return (word)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

static word core_count(void) {
#ifdef __linux__
    cpu_set_t allowed;
    if (!sched_getaffinity(0, sizeof allowed, &allowed)) return CPU_COUNT(&allowed);
#endif
    return sysconf(_SC_NPROCESSORS_ONLN);
}

static void *block_allocate(word size) {
    void *block;
    if (posix_memalign(&block, size < HUGE_PAGE ? BLOCK_ALIGNMENT : HUGE_PAGE, size)) return 0;
#ifdef MADV_HUGEPAGE
    if (size >= HUGE_PAGE) madvise(block, size - size % HUGE_PAGE, MADV_HUGEPAGE);
#endif
    return block;
}

static word nanoseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (word)time.tv_sec * 1000000000 + time.tv_nsec;
}

#endif
