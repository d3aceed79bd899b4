/* How every benchmark samples, those of peers too. */
#ifndef WB_TEST_SAMPLING_H
#define WB_TEST_SAMPLING_H

#include <algorithm>
#include <cstdint>
#include <vector>

constexpr int REPEATS = 7;
constexpr uint32_t RALLY_ROUNDS = 2000;
constexpr size_t RALLY_SIZES[] = {8, 1024, 7168, 65536};
constexpr size_t FEW_BLOCKS[] = {1, 8, 32}, FEW_BLOCKS_BYTES = size_t(256) << 20;

inline double median(std::vector<double> samples)
{
    std::sort(samples.begin(), samples.end());
    return samples[samples.size() / 2];
}

template <class Sample> double median_of(Sample sample)
{
    sample(); /* warms up */
    std::vector<double> samples;
    for (int i = 0; i < REPEATS; i++)
        samples.push_back(sample());
    return median(samples);
}

/* Of what `enqueue` puts on the thread's stream; 0 after an error. */
template <class Enqueue> double gigabytes_per_second(size_t bytes, Enqueue enqueue)
{
    cudaEvent_t start, end;
    cudaEventCreate(&start);
    cudaEventCreate(&end);
    const double result = median_of([&] {
        float milliseconds = 0;
        cudaEventRecord(start, cudaStreamPerThread);
        enqueue();
        cudaEventRecord(end, cudaStreamPerThread);
        const bool timed =
            !cudaEventSynchronize(end) && !cudaEventElapsedTime(&milliseconds, start, end);
        return timed ? double(bytes) / 1e6 / milliseconds : 0;
    });
    cudaEventDestroy(start);
    cudaEventDestroy(end);
    return result;
}

#endif
