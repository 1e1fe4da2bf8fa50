// Works the C++ library: containers, streams, regular expressions, threads and exceptions.
#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <future>
#include <iomanip>
#include <iostream>
#include <map>
#include <regex>
#include <sstream>
#include <variant>

static volatile std::sig_atomic_t signals;

struct Guard {
    std::string &log;
    ~Guard() { log += std::to_string(std::uncaught_exceptions()); }
};

static std::string fail(int how, const std::string &text) {
    std::string log;
    try {
        Guard guard{log};
        std::istringstream in(text);
        switch (how % 8) {
        case 0:
            return std::to_string(std::stoi(text));
        case 1:
            return text.substr(text.size() + 1);
        case 2:
            return std::to_string(std::regex("(" + text).mark_count());
        case 3:
            return std::to_string(std::filesystem::file_size("missing/" + text));
        case 4:
            return in.exceptions(std::ios::failbit), in >> how, "read";
        case 5:
            return std::get<std::string>(std::variant<int, std::string>(how));
        case 6:
            return std::locale(text.c_str()).name();
        default:
            return std::async(std::launch::async, fail, 0, text).get() + text.at(how + 99);
        }
    } catch (const std::exception &error) {
        return log + typeid(error).name() + error.what();
    }
}

int main() {
    std::signal(SIGUSR1, [](int) { signals = signals + 1; });
    std::map<std::string, double> table;
    const std::regex number("[0-9]+\\.([0-9]{2})");
    for (int round = 0; round < 20000; round++) {
        std::stringstream text;
        text << 'k' << std::hex << round * 2654435761u % 997 << ' ' << std::fixed << round / 7.0;
        std::string key;
        double value;
        text >> key >> value;
        table[std::regex_replace(text.str(), number, "$1").substr(0, 5)] += value;
        if (round % 11 == 0)
            table[fail(round / 11, key)]++, std::raise(SIGUSR1);
    }
    for (const auto &[key, value] : table)
        std::cout << std::quoted(key) << ' ' << std::setprecision(12) << value << '\n';
    std::cout << signals << " signals\n";
}
