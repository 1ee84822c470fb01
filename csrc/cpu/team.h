// Threads for hundreds of short jobs in a row.
//
// OpenMP ends each job with a barrier, so a thread that has lost its core holds up all the others
// every time. Here a job ends when its tasks are done, whoever did them.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace nybble {

class Team {
public:
    explicit Team(int64_t threads) : shares_(threads) {
        try {
            while (size() < threads) helpers_.emplace_back(&Team::help, this, size());
        } catch (const std::system_error&) {  // fewer threads can do the same work
        }
    }

    ~Team() {
        is_closed_ = true;
        announce();
        for (std::thread& helper : helpers_) helper.join();
    }

    int size() const { return int(helpers_.size()) + 1; }

    // Calls body(thread, task) for each task in [0, count). The body must not throw.
    template <class Body> void run(int64_t count, const Body& body) {
        if (count == 1) return body(0, 0);
        body_ = &body;
        call_ = [](const void* body, int thread, int64_t task) {
            (*static_cast<const Body*>(body))(thread, task);
        };
        unfinished_.store(count, std::memory_order_relaxed);
        for (int i = 0; i < size(); ++i)
            shares_[i].tasks.store({int32_t(count * i / size()), int32_t(count * (i + 1) / size())},
                                   std::memory_order_release);
        announce();
        work(0);
        while (!wait(kLeaderSpins, [&] { return unfinished_ == 0; })) {
        }
    }

private:
    using Clock = std::chrono::steady_clock;
    using Time = std::chrono::microseconds;
    // A waiting thread spins, and then offers its core to others. A helper does that early, since
    // it may be on the leader's core. It sleeps only if no step seems to follow.
    static constexpr Time kHelperSpins{10}, kLeaderSpins{200}, kStaysAwake{2000};

    struct alignas(8) Tasks {
        int32_t begin, end;
    };
    struct alignas(128) Share {
        std::atomic<Tasks> tasks{Tasks{}};
    };

    template <class Condition> static bool wait(Time spins, const Condition& is_over) {
        for (const auto began = Clock::now(); !is_over();) {
            const auto waited = Clock::now() - began;
            if (waited > kStaysAwake) return false;
            if (waited > spins) std::this_thread::yield();
#ifdef __x86_64__
            __builtin_ia32_pause();
#endif
        }
        return true;
    }

    void announce() {
        ++jobs_;
        if (sleepers_ == 0) return;
        const std::lock_guard lock(mutex_);
        alarm_.notify_all();
    }

    void help(int thread) {
        for (uint64_t seen = 0; !is_closed_; work(thread)) {
            const auto has_news = [&] { return jobs_ != seen || is_closed_; };
            if (!wait(kHelperSpins, has_news)) {
                std::unique_lock lock(mutex_);
                ++sleepers_;
                alarm_.wait(lock, has_news);
                --sleepers_;
            }
            seen = jobs_;
        }
    }

    // A thread goes through its own share in order, which streams memory, and then takes from the
    // ends of the others. A job cannot end before its last taken task, so `body_` is that task's.
    void work(int thread) {
        for (size_t i = 0; i < shares_.size(); ++i) {
            std::atomic<Tasks>& share = shares_[(thread + i) % shares_.size()].tasks;
            int64_t done = 0;
            for (Tasks left = share; left.begin < left.end; left = share) {
                if (!share.compare_exchange_weak(left, {left.begin + (i == 0), left.end - (i > 0)}))
                    continue;
                call_(body_, thread, i == 0 ? left.begin : left.end - 1);
                ++done;
            }
            if (done) unfinished_ -= done;
        }
    }

    std::vector<Share> shares_;
    std::vector<std::thread> helpers_;
    alignas(128) std::atomic<uint64_t> jobs_{0};
    const void* body_ = nullptr;
    void (*call_)(const void*, int, int64_t) = nullptr;
    std::atomic<bool> is_closed_{false};
    std::atomic<int> sleepers_{0};
    alignas(128) std::atomic<int64_t> unfinished_{0};
    std::mutex mutex_;
    std::condition_variable alarm_;
};

}  // namespace nybble
