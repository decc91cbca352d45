// Empty tasks through oneTBB's task_group. Prints seconds for one.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <tbb/global_control.h>
#include <tbb/task_group.h>
#include <vector>

int main(int argc, char **argv)
{
    std::vector<char> marks(argc == 2 ? std::strtoul(argv[1], nullptr, 10) : 1);
    tbb::global_control two(tbb::global_control::max_allowed_parallelism, 2);
    auto began = std::chrono::steady_clock::now();
    tbb::task_group group;
    for (char &mark : marks) {
        group.run([&mark] { mark = 1; });
    }
    group.wait();
    std::chrono::duration<double> time = std::chrono::steady_clock::now() - began;
    std::printf("%g\n", time.count() / static_cast<double>(marks.size()));
    return std::count(marks.begin(), marks.end(), 0) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
