// Works Rust's standard library: collections, formatting, threads, and panics that run destructors.
use std::collections::{BTreeMap, HashMap};
use std::sync::{mpsc, Arc, Mutex};
use std::{panic, thread};

struct Guard(Arc<Mutex<u64>>, u64);

impl Drop for Guard {
    fn drop(&mut self) {
        *self.0.lock().unwrap() += self.1 + thread::panicking() as u64;
    }
}

fn work(round: u64, dropped: Arc<Mutex<u64>>) -> String {
    let _guard = Guard(dropped, round);
    let mut numbers: Vec<f64> = (0..round % 90).map(|n| (n * 7919 % 101) as f64 / 3.0).collect();
    numbers.sort_by(f64::total_cmp);
    match round % 7 {
        0 => format!("{}", numbers[round as usize % 97]),
        1 => format!("{:?}", format!("{round}x").parse::<u64>().unwrap()),
        2 => format!("{}", round / (round % 3)),
        _ => format!("{:.3?}", &numbers[..numbers.len().min(3)]).to_uppercase(),
    }
}

fn main() {
    panic::set_hook(Box::new(|_| {}));
    let (dropped, (sender, receiver)) = (Arc::new(Mutex::new(0)), mpsc::channel());
    for first in 0..3 {
        let (dropped, sender) = (dropped.clone(), sender.clone());
        thread::spawn(move || {
            for round in (first..90_000).step_by(3) {
                let result = panic::catch_unwind(|| work(round, dropped.clone()));
                sender.send(result.unwrap_or_else(|e| format!("{:?}", e.downcast_ref::<String>()))).unwrap();
            }
        });
    }
    drop(sender);
    let mut counts = HashMap::new();
    for text in receiver {
        *counts.entry(text).or_insert(0) += 1;
    }
    println!("{:#?} {}", counts.iter().collect::<BTreeMap<_, _>>(), dropped.lock().unwrap());
    let trace = std::backtrace::Backtrace::force_capture().to_string();
    println!("{}", trace.contains("__libc_start_main"));
}
