/* How every benchmark samples, those of peers too. */
#ifndef WB_TEST_SAMPLING_H
#define WB_TEST_SAMPLING_H

#include <algorithm>
#include <cstdint>
#include <vector>

constexpr int REPEATS = 7;
constexpr uint32_t PINGPONG_ROUNDS = 250;
constexpr size_t PINGPONG_SIZES[] = {8, 1024, 7168, 65536};
constexpr size_t COURTS = 16, COURT_BYTES = 140 << 10;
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

template <class Sample> double median_of_means(uint32_t count, Sample nth_sample)
{
    return median_of([&] {
        double sum = 0;
        for (uint32_t nth = 0; nth < count; nth++)
            sum += nth_sample(nth);
        return sum / count;
    });
}

/* A word's address decides how far its part of the L2 cache is from each SM, so a sample of a round
 * trip is the mean over many places. `time_at` takes the place's offset. */
template <class Time> double median_over_courts(Time time_at)
{
    return median_of_means(COURTS, [&](uint32_t nth) { return time_at(nth * COURT_BYTES); });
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
