int ledger(int argc, char **argv);

int main(int argc, char **argv) { return ledger(argc, argv); }
