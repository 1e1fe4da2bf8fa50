import java.io.RandomAccessFile;
import java.nio.MappedByteBuffer;
import java.nio.channels.FileChannel;

public class Counter {
    public static void main(String[] arguments) throws Exception {
        FileChannel file = new RandomAccessFile("pool", "rw").getChannel();
        MappedByteBuffer pool = file.map(FileChannel.MapMode.READ_WRITE, 0, 4096);
        long sum = 0;
        for (int i = 0; i < 3_000_000; i++) sum += Integer.toString(i).length();
        pool.putLong(64, sum);
        pool.force();
        System.out.println(pool.getLong(64));
    }
}
